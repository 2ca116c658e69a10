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


_HINTS = ("token", "secret", "pass", "cred", "key", "_pat", "cookie", "jwt", "auth", "dsn", "webhook")
_SHAPE_HINTS = ("://", "hf_", "gh", "sk-", "AKIA", "ASIA", "xox", "eyJ")
_SECRET_VARIABLE = re.compile(
    r"token(?!s|iz)|secret|passw|passphrase|credential|cookie|authorization|webhook|apikey"
    r"|(?:^|[_-])(?:pass|pat|jwt|auth|dsn)(?:$|_\d)|(?<!public)(?<!public_)(?<!_p)(?<!_ib)_key(?:$|_)",
    re.IGNORECASE,
)
_ASSIGNMENT = re.compile(r"""(?<![\w-])(")?([\w-]{3,100})(=|"\s*:\s*|: +)""")
_IN_STRING = re.compile(r'(?:[^"\\\n]|\\.)*')
_VALUE = re.compile(r""""(?:[^"\\\n]|\\.)*"|'[^'\n]*'|.*?(?= +-| +\w+=|$)""", re.MULTILINE)
_SHAPES = re.compile(
    r"(?<=://)[^\s/@:\"]*:[^\s/@\"]+(?=@)"
    r"|\b(?:hf_[A-Za-z0-9]{30,}|gh[opsur]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|sk-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}"
    r"|xox[a-z]-[\w-]{10,}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]+)"
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:[^\"]{0,20000}?-----END [A-Z ]*-----)?")


def may_hold_secrets(text: str) -> bool:
    """A quick look, for logs too long to search with patterns throughout."""
    lower = text.lower()
    return any(hint in lower for hint in _HINTS) or any(hint in text for hint in _SHAPE_HINTS)


def redacted(text: str) -> tuple[str, set[str]]:
    """A log or a command line without the secrets in it, known by name or by shape, and what they were."""
    text, keys = _PRIVATE_KEY.subn(BLANK, text)
    lines, found = text.split("\n"), {"a private key"} if keys else set()
    for number, line in enumerate(lines):
        if may_hold_secrets(line):
            lines[number], shapes = _SHAPES.subn(BLANK, _without_assigned(line, found))
            found |= {"a token or password, by its shape"} if shapes else set()
    return "\n".join(lines), found


def _without_assigned(line: str, found: set[str]) -> str:
    kept, place = [], 0
    for assignment in _ASSIGNMENT.finditer(line):
        if assignment.start() < place or not _SECRET_VARIABLE.search(assignment[2]):
            continue
        is_json_key, is_in_string = assignment[3].startswith('"'), bool(assignment[1])
        value = (_IN_STRING if is_in_string and not is_json_key else _VALUE).match(line, assignment.end())
        assert value is not None
        quote = value[0][0] if value[0][:1] in ("'", '"') and (is_json_key or not is_in_string) else ""
        if value[0].strip("'\"\r") not in ("", BLANK) and (quote or not is_json_key):
            kept += [line[place : value.start()], quote + BLANK + quote]
            place = value.end()
            found.add(assignment[2])
    return "".join([*kept, line[place:]])
