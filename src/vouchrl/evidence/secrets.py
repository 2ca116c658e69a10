"""Keeping secrets out of what is stored."""

import os
import re
from collections.abc import Iterable
from typing import Any

BLANK = "<secret>"

_SECRET_NAME = re.compile(
    r"^token$|(hub|hf|auth|access|api|bearer|session|gym|github)_?token$|(api|access|secret|private)_?key$"
    r"|(^|_)(secret|password|passphrase|authorization)$",
    re.IGNORECASE,
)
_SHORTEST = 8  # a shorter value would match ordinary text


def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def blanked(value: Any) -> Any:
    """JSON data without the values of keys that are named like secrets."""
    if isinstance(value, dict):
        return {key: BLANK if item and is_secret_name(key) else blanked(item) for key, item in value.items()}
    return [blanked(item) for item in value] if isinstance(value, list) else value


def scrubbed(text: str, known: Iterable[str | None] = ()) -> str:
    """`text` without the `known` secrets, those in the environment, or a literal assigned to a name like one."""
    variables = (value for name, value in os.environ.items() if is_secret_name(name) or name.endswith("_TOKEN"))
    for secret in (*known, *variables):
        if secret and len(secret) >= _SHORTEST:
            text = text.replace(secret, BLANK)

    def blank(match: re.Match[str]) -> str:
        return f"{match[1]}{match[2]}{match[3]}{BLANK}{match[3]}" if is_secret_name(match[1]) else match[0]

    return re.sub(rf"""\b(\w+)(\s*=\s*)(["'])[^"'\s]{{{_SHORTEST},}}\3""", blank, text)
