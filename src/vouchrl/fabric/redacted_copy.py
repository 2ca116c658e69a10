"""Copying a log or a report into a record, without the secrets in it."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from vouchrl.core.text import open_text
from vouchrl.evidence.redaction import Redactor
from vouchrl.fabric.logs import SIZE_LIMIT

_BLOCK = 2**20


def _blocks(path: Path) -> Iterator[str]:
    with open_text(path, SIZE_LIMIT) as file:
        while block := file.read(_BLOCK) + file.readline(_BLOCK):
            if "-----BEGIN " in block[-20000:]:
                block += file.read(20000) + file.readline(_BLOCK)
            yield block


def _is_binary(path: Path) -> bool:
    with open_text(path, SIZE_LIMIT) as file:
        start = file.read(8192)
    return start.startswith("%PDF") or start.count("\0") + start.count("\ufffd") > len(start) / 20


def copy_redacted(source: Path, target: Path, with_secrets: bool, may_be_binary: bool = False) -> set[str]:
    """Copy `source` to `target`, redacted unless `with_secrets`, and return the names of the secrets found.

    A file without secrets is copied byte for byte.
    """
    target.parent.mkdir(exist_ok=True)
    redactor = Redactor()
    for block in () if may_be_binary and _is_binary(source) else _blocks(source):
        redactor.text(block)
    if with_secrets or not redactor.found:
        shutil.copyfile(source, target)
    else:
        with target.open("w", encoding="utf-8") as file:
            file.writelines(map(redactor.text, _blocks(source)))
    return redactor.found
