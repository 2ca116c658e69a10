"""Reading users' text files, whatever their encoding and line endings."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any, TextIO

from vouchrl.core.errors import InputError, one_line

StrPath = str | os.PathLike[str]

MOST_DEPTH = 64
"""How deeply a user's data may be nested."""

_ASSUMED = "windows-1252"
_REMEDY = "save it as UTF-8, or give a table's encoding with --encoding or env.encoding"

log = logging.getLogger(__name__)
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())  # it would print a warning for an empty file


def cut(text: str, most: int = 1000) -> str:
    """Shorten `text` for display by removing its middle, if it is longer than `most`."""
    half = most // 2
    return text if len(text) <= most else f"{text[:half]}[…{len(text) - 2 * half} more…]{text[-half:]}"


def visible(text: str) -> str:
    """`text` with its control characters written as escapes, so that a model's reply cannot steer a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    """Such as "1 step" or "2 batches"."""
    return f"{number} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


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


def read_text(path: Path, limit: int, encoding: str | None = None) -> str:
    """The file's text with `\\n` line ends. Without an `encoding` it is Unicode, or Windows-1252 with a warning."""
    check_size(path, limit)
    try:
        raw = path.read_bytes()
        text = raw.decode(encoding).removeprefix("\ufeff") if encoding else _decode(path, raw)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except LookupError as error:
        raise InputError(f"{encoding!r} is not a text encoding; name one such as cp1251 or shift_jis") from error
    except UnicodeError as error:
        raise InputError(f"{path}: not valid {encoding}: {error}") from error
    if "\0" in text:
        raise InputError(f"{path}: not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def open_text(path: Path, limit: int) -> TextIO:
    """Open a file that is too large to read at once, such as a log. Bytes that do not decode are read as U+FFFD."""
    check_size(path, limit)
    try:
        with path.open("rb") as file:
            return path.open(encoding=json.detect_encoding(file.read(4)), errors="replace")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def _decode(path: Path, raw: bytes) -> str:
    from bs4.dammit import UnicodeDammit  # slow to import, and most commands read no text file

    # The encodings are tried in order. Detectors that guess by statistics misread short files.
    read = UnicodeDammit(raw, user_encodings=[json.detect_encoding(raw), _ASSUMED])
    text, encoding = read.unicode_markup or "", read.original_encoding or ""
    if text and (read.contains_replacement_characters or not encoding.startswith(("utf", _ASSUMED))):
        raise InputError(f"{path}: not valid text in Unicode or Windows-1252; {_REMEDY}")
    if encoding == _ASSUMED and "\0" not in text:
        number, line = next(((n, line) for n, line in enumerate(text.splitlines(), 1) if not line.isascii()), (1, ""))
        sample = one_line(line[max(len(re.split(r"[^\0-\x7f]", line, maxsplit=1)[0]) - 40, 0) :], 100)
        log.warning(
            "%s is not Unicode, so it is read as Windows-1252, and line %d reads %r. If that is wrong, %s",
            *(path, number, sample, _REMEDY),
        )
    return text
