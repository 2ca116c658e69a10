"""The rules by which plans of format 1 left secrets out of a grader's digest. Their runs are still compared by them."""

import os
import re
from collections.abc import Iterable

from vouchrl.core.secrets import BLANK

_SECRET_NAME = re.compile(
    r"^token$|(hub|hf|auth|access|api|bearer|session|gym|github)_?token$|(api|access|secret|private)_?key$"
    r"|(^|_)(secret|password|passphrase|authorization)$",
    re.IGNORECASE,
)


def is_left_out(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def source_as_bound(text: str, known: Iterable[str | None]) -> str:
    variables = (value for name, value in os.environ.items() if is_left_out(name) or name.endswith("_TOKEN"))
    for secret in (*known, *variables):
        if secret and len(secret) >= 8:
            text = text.replace(secret, BLANK)

    def blank(match: re.Match[str]) -> str:
        return f"{match[1]}{match[2]}{match[3]}{BLANK}{match[3]}" if is_left_out(match[1]) else match[0]

    return re.sub(r"""\b(\w+)(\s*=\s*)(["'])[^"'\s]{8,}\3""", blank, text)
