"""Users' text files, however they were saved."""

import codecs
import os
from pathlib import Path
from typing import Any, TextIO

from vouchrl.core.errors import InputError

StrPath = str | os.PathLike[str]

MOST_DEPTH = 64
"""How deeply a user's data may be nested."""

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]


def cut(text: str, most: int = 1000) -> str:
    """`text` for showing: without its middle, if it is long."""
    half = most // 2
    return text if len(text) <= most else f"{text[:half]}[…{len(text) - 2 * half} more…]{text[-half:]}"


def size_text(size: float) -> str:
    power = min(max(int(size * 1.001).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def is_too_deep(value: Any, most: int = MOST_DEPTH) -> bool:
    level = [value]
    for _ in range(most + 1):
        if not (nested := [one for one in level if isinstance(one, dict | list)]):
            return False
        level = [inner for one in nested for inner in (one.values() if isinstance(one, dict) else one)]
    return True


def check_size(path: Path, limit: int) -> None:
    """Refuse anything but a readable file of at most `limit` bytes."""
    if not path.is_file():
        raise InputError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
    if path.stat().st_size > limit:
        raise InputError(f"{path}: larger than the limit of {limit // 2**20:,} MiB")


def read_text(path: Path, limit: int) -> str:
    """The file's text with `\\n` line ends. It may be UTF-8, -16 or -32, or Windows-1252."""
    check_size(path, limit)
    try:
        raw = path.read_bytes()
        text = _decode(raw)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not valid text; save the file as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{path}: not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def open_text(path: Path, limit: int) -> TextIO:
    """For a file too large to hold, such as a log. Bytes that are not text read as U+FFFD."""
    check_size(path, limit)
    try:
        with path.open("rb") as file:
            encoding = _marked_encoding(file.read(4))
        return path.open(encoding=encoding or "utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def _marked_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    return ("utf-16-be" if start[0] == 0 else "utf-16-le") if start[:2].count(0) == 1 else None


def _decode(raw: bytes) -> str:
    if encoding := _marked_encoding(raw[:4]):
        return raw.decode(encoding)
    try:
        return raw.decode("utf-8")
    except UnicodeDecodeError:
        # Some valid multi-byte characters mean damaged UTF-8, which another encoding would only garble.
        if not raw.decode("utf-8", "ignore").isascii():
            raise
        return raw.decode("cp1252")
