"""Copying a log or a report into a record, without the secrets in it."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from vouchrl.core.text import open_text
from vouchrl.evidence.secrets import may_hold_secrets, redacted
from vouchrl.fabric.logs import SIZE_LIMIT

_BLOCK = 2**20


def _blocks(path: Path) -> Iterator[tuple[str, set[str]]]:
    with open_text(path, SIZE_LIMIT) as file:
        while block := file.read(_BLOCK) + file.readline(_BLOCK):
            if "-----BEGIN " in block[-20000:]:
                block += file.read(20000) + file.readline(_BLOCK)
            yield redacted(block) if may_hold_secrets(block) else (block, set())


def _is_binary(path: Path) -> bool:
    with open_text(path, SIZE_LIMIT) as file:
        start = file.read(8192)
    return start.startswith("%PDF") or start.count("\0") + start.count("\ufffd") > len(start) / 20


def keep(source: Path, target: Path, with_secrets: bool, may_be_binary: bool = False) -> set[str]:
    """Returns the names of the secrets found. A file with none is copied byte for byte."""
    target.parent.mkdir(exist_ok=True)
    blocks = () if may_be_binary and _is_binary(source) else _blocks(source)
    found = {name for _, names in blocks for name in names}
    if with_secrets or not found:
        shutil.copyfile(source, target)
    else:
        with target.open("w", encoding="utf-8") as file:
            file.writelines(block for block, _ in _blocks(source))
    return found
