"""Importing exports into a pack, atomically."""

import contextlib
import dataclasses
import sqlite3
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from vouchrl.core.errors import Fault, InputError, one_line
from vouchrl.core.text import StrPath
from vouchrl.evidence.files import sync, waiting_for_lock
from vouchrl.triage.exports import LONGEST_TEXT, read_export
from vouchrl.triage.items import Item
from vouchrl.triage.pack import fill, is_synthetic, stored_items


def import_exports(
    exports: Sequence[StrPath],
    pack: StrPath,
    *,
    repository: str | None = None,
    clone: StrPath | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """Add the exports' items to a pack. Of two copies of an item, the one that was updated later is kept.

    `clone` is a git clone of the repository, from which diffs are read.
    """
    path, dropped = Path(pack), Counter[str]()
    if path.is_dir():
        raise InputError(f"{path} is a folder; --pack names a file")
    incoming = [item for export in exports for item in read_export(Path(export), repository, dropped, encoding)]
    if not incoming:
        raise InputError(f"{exports[0]} has no issues or pull requests; each needs a number, a title and a time")
    if clone is not None:
        _add_diffs(incoming, Path(clone))
    with waiting_for_lock(path.with_name(f".{path.name}.lock")):
        before = {(item.repository, item.number): item for item in stored_items(path)} if path.exists() else {}
        items = dict(before)
        for item in incoming:
            old = items.get(key := (item.repository, item.number))
            if (
                old is None
                or item.updated > old.updated
                or (item.updated == old.updated and item.diff and not old.diff)
            ):
                items[key] = dataclasses.replace(item, diff=item.diff or (old.diff if old else None))
        if items != before:
            write_pack(path, items.values(), synthetic=bool(before) and is_synthetic(path))
    kept, outcomes = len(items) - len(before), Counter(item.outcome or "history only" for item in items.values())
    return {
        "path": str(path),
        "kept": kept,
        "merged": len(incoming) - kept,
        "dropped": dropped.total(),
        "dropped_because": dict(dropped),
        "changed": items != before,
        "items": len(items),
        "diffs": sum(item.diff is not None for item in items.values()),
        "repositories": dict(Counter(item.repository for item in items.values())),
        "outcomes": dict(outcomes.most_common()),
    }


def write_pack(path: Path, items: Iterable[Item], synthetic: bool = False) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".import-") as scratch:
        try:
            with contextlib.closing(sqlite3.connect(staged := Path(scratch, path.name))) as database:
                fill(database, items, synthetic)
        except sqlite3.OperationalError as error:
            raise Fault(f"cannot write {path}: {one_line(error)}") from error
        sync(staged)
        staged.replace(path)


def _git(clone: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", "-C", clone, *arguments], capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise Fault(f"cannot run git: {error.strerror}") from error
    if done.returncode:
        raise InputError(f"{clone}: {one_line(done.stderr)}")
    return done.stdout


def _add_diffs(items: list[Item], clone: Path) -> None:
    """Give each merged pull request the diff of the commit whose subject names it, as GitHub's merge commits do."""
    commits: dict[str, str] = {}
    for line in _git(clone, "log", "--first-parent", "--format=%H %s").splitlines():
        commit, _, subject = line.partition(" ")
        if subject.startswith("Merge pull request #"):
            commits[subject.split()[3][1:]] = commit
        elif subject.endswith(")"):
            commits[subject.rpartition("(#")[2][:-1]] = commit
    for item in items:
        if item.is_pull and item.diff is None and (found := commits.get(str(item.number))):
            plain = ["--format=", "--diff-merges=first-parent", "--no-ext-diff", "--no-textconv", "--no-color"]
            item.diff = _git(clone, "show", *plain, found).replace("\0", "")[:LONGEST_TEXT] or None
