"""Canonical JSON: one serialisation for each value, so that equal values have equal digests."""

import enum
import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from vouchrl.core.text import MOST_DEPTH, is_too_deep


def canonical(value: Any) -> bytes:
    """Sorted keys, no spaces and ASCII only. NaN and infinity raise `ValueError`."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def digest(value: Any) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()


def rows_digest(rows: Iterable[Any]) -> str:
    hasher = hashlib.sha256()
    for row in rows:
        hasher.update(canonical(plain(row)) + b"\n")
    return hasher.hexdigest()


def parse(data: bytes) -> dict[str, Any]:
    """The JSON object in `data`. Anything else, NaN included, raises `ValueError`."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not JSON")

    try:
        value = json.loads(data, parse_constant=refuse)
    except RecursionError as error:
        raise ValueError("nested too deeply") from error
    if not isinstance(value, dict):
        raise ValueError("not a JSON object")
    # Allow twice the depth of user data, since we store that data inside our own objects. Counting brackets first
    # spares most data the walk.
    if data.count(b"{") + data.count(b"[") > 2 * MOST_DEPTH and is_too_deep(value, 2 * MOST_DEPTH):
        raise ValueError("nested too deeply")
    return value


def plain(value: Any) -> Any:
    """`value` as JSON data. An object with no such form becomes its type's name, since a `repr` may hold an address."""
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)  # numpy's float64 is a subclass
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=canonical)
    if isinstance(value, bytes):
        return f"<bytes {hashlib.sha256(value).hexdigest()}>"
    if isinstance(value, os.PathLike) or type(value).__module__ in ("datetime", "decimal", "uuid"):
        return str(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return str(value) if type(value).__name__ == "dtype" else f"<{type(value).__name__}>"
