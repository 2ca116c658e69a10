"""File digests, locks, and atomic writes, after which a crash leaves a file either complete or absent."""

import fcntl
import hashlib
import itertools
import math
import os
import stat
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vouchrl.core.distributed_map import spread
from vouchrl.core.errors import Fault, InputError

LOCK = ".lock"
PARTIAL = ".partial"
"""The suffix of a file that is still being written."""

_held: set[Path] = set()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the digest of each of `names` that is a regular file."""
    names = [name for name in names if is_plain_file(folder / name)]
    return dict(zip(names, spread(file_digest, [folder.absolute() / name for name in names]), strict=True))


def is_plain_file(path: Path) -> bool:
    """Whether `path` is a regular file. A link could lead out of a record's folder, and a pipe could block forever."""
    return path.is_file() and not path.is_symlink()


def entries(folder: Path, skip: Collection[str] = ()) -> Iterator[str]:
    """Yield the sorted relative paths of everything under `folder` except folders. `skip` names top-level entries."""
    for path in sorted(folder.iterdir()):
        if path.name in skip:
            continue
        if path.is_dir() and not path.is_symlink():
            yield from (f"{path.name}/{inner}" for inner in entries(path))
        else:
            yield path.name


def sync(path: Path) -> None:
    """Wait until the file, or the folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    spread(sync, [*folder.absolute().rglob("*"), folder.absolute()])


def share_like_folder(files: Iterable[Path]) -> None:
    """Let whoever may read each file's folder read the file. safetensors writes its files for their owner alone."""
    for file in filter(is_plain_file, files):
        with suppress(PermissionError):  # it is someone else's, or the file system has no modes
            file.chmod(stat.S_IMODE(file.stat().st_mode) | (file.parent.stat().st_mode & 0o044))


def write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL)
    try:
        partial.write_bytes(data)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def new_folder(out: Path | None, default: Path) -> Path:
    """Return the folder for a new record, which must be absent or empty.

    That is `out` if it is given, and otherwise the first free one of `default`, `default-2` and so on.
    """

    def is_free(path: Path) -> bool:
        return not path.exists() or (path.is_dir() and not any(path.iterdir()))

    if out is None:
        numbered = (default.with_name(f"{default.name}-{number}") for number in itertools.count(2))
        out = next(filter(is_free, itertools.chain([default], numbered)))
    if not is_free(out):
        raise InputError(f"{out} already holds other work; choose another --out")
    require_folder_for(out)
    return out


def require_folder_for(out: Path) -> None:
    if not next(path for path in out.absolute().parents if path.exists()).is_dir():
        raise InputError(f"cannot write to {out}: a file is in the way; choose another --out")


@contextmanager
def waiting_for_lock(path: Path, seconds: float = math.inf) -> Iterator[None]:
    """Hold the lock `path`, once any other process has let go of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + seconds
    with path.open("ab") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError as error:
                if time.monotonic() >= deadline:
                    raise Fault(f"another process still holds {path} after {seconds:g} s") from error
                time.sleep(0.1)
        yield


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock `folder` against other processes.

    The kernel releases the lock when this process dies, so it is never stale.
    """
    key, busy = folder.resolve(), InputError(f"{folder} is in use by another process that is still running")
    if key in _held:  # lockf never refuses a process its own lock, and closing a second handle would release the first
        raise busy
    with (folder / LOCK).open("ab") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise busy from error
        _held.add(key)
        try:
            yield
        finally:
            _held.discard(key)
