"""The secret detector for everything that is stored or printed. It matches secrets by name, format and known value.

`python_secrets` and `evidence.redaction` apply it to Python source and to logs.
"""

import functools
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

BLANK = "<secret>"

SHAPES = re.compile(
    r"(?<=://)(?!git@|\{[^@/]*\}@)[^\s/@\"]+(?=@)"  # the credentials in a URL
    r"|(?:\b|(?<=\\[nt])|(?<=%20))(?:(?:hf|gh[opsur]|gsk|r8|fw|npm|[sr]k_(?:live|test))_[A-Za-z0-9]{20,}"
    r"|(?:github_pat|wandb_v1|lsv2|pcsk)_\w{30,}|(?:sk|csk|xai|pplx|tvly|glpat|nvapi|xox[a-z])-[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]+)"
)
"""The forms in which providers issue keys."""
PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:[^\"]{0,20000}?-----END [A-Z ]*-----)?")

_NAME_HINTS = (
    "token", "secret", "pass", "pwd", "cred", "key", "_pat", "cookie", "jwt", "auth", "dsn", "webhook", "sig=",
    "bearer",
)  # fmt: skip
_SHAPE_HINTS = (
    "://", "hf_", "gh", "sk_", "rk_", "r8_", "fw_", "npm_", "wandb_", "lsv2_", "sk-", "xai-", "pplx-", "tvly-",
    "glpat-", "nvapi-", "xox", "AKIA", "ASIA", "AIza", "eyJ",
)  # fmt: skip
_SECRET_NAME = re.compile(
    r"^token$|(hub|hf|auth|access|api|bearer|session|gym|github)[_-]?token$|(api|access|secret|private)[_-]?key$"
    r"|(^|[_-])(secret|password|passwd|passphrase|authorization)$",
    re.IGNORECASE,
)
_SECRET_WORD = re.compile(
    r"[a-z]*(?:token|secrets?|password|passwd|apikey)|passphrase|sshpass|credentials?|cookie|jwt|authorization|auth|dsn"
    r"|webhook|sig|bearer"
)
_PAIR = re.compile(
    r"""(?<![\w.-])(?P<name>-{0,2}[A-Za-z][\w.-]{1,99})(?:\\?["'\]]{0,2}[ \t]*[=:][ \t]*| +)"""
    r"""(?=(?P<quote>\\?["'])?(?:(?:Bearer|Basic) +)?(?P<value>[^\s"'\\,;&)}]{8,4096}))"""
)
_PLACEHOLDER = re.compile(
    r"\s*(<.*>|\[.*\]|\$?\{.*|\$[A-Z_]+|[A-Z_]+_(KEY|TOKEN|SECRET|PASSWORD)|(?i:(not|your|dummy)[-_ ][a-z_ -]+))\s*",
    re.DOTALL,
)
_WORD_LIKE = re.compile(r"[A-Za-z0-9_+/-]{16,}={0,2}")
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_HEXADECIMAL = re.compile(r"(?![a-f]{32})[0-9a-f]{32}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_DIGEST_WORD = re.compile(r"(?<![a-z])(sha\d*|md5|hash|digest|checksum|commit|rev|revision|snapshots)(?![a-z])")
_SHORTEST = 8  # a shorter value would match ordinary text

_remembered: set[str] = set()


def may_hold_secrets(text: str) -> bool:
    """A cheap substring test, which spares long text the regular expressions if it cannot hold a secret."""
    lower = text.lower()
    return any(hint in lower for hint in _NAME_HINTS) or any(hint in text for hint in _SHAPE_HINTS)


def is_secret_name(name: str) -> bool:
    """Whether the name certainly belongs to a secret, as `api_key` does."""
    return _SECRET_NAME.search(name) is not None


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


@functools.lru_cache(4096)
def hints_at_secret(name: str, last_word_only: bool = False) -> bool:
    """Whether the name might belong to a secret. Both `JUDGE_KEY` and `SORT_KEY` might, so their values must decide."""
    words = _words(name)
    if is_secret_name(name) or any(map(_SECRET_WORD.fullmatch, words[-1:] if last_word_only else words)):
        return True
    ends_so = len(words) > 1 and words[-1] in ("key", "pass", "pwd", "pat")
    return ends_so and words[-2] not in ("public", "pub", "ib", "p", "old")


def _looks_random(text: str, shortest: int) -> bool:
    """Whether `text` has a run of characters that switches between cases and digits more often than words do."""
    for run in re.findall(rf"[A-Za-z0-9]{{{shortest},}}", text):
        pieces = _PIECE.findall(run)
        if len(run) < 3.2 * len(pieces) or sum(map(str.isdigit, pieces)) > 2:
            return True
    return False


def _looks_like_key(value: str) -> bool:
    word = re.sub("^(Bearer|Basic|Token) +", "", value.strip())
    runs = (run for run in re.findall("[A-Za-z0-9]{10,}", word) if not run.isalpha() and not run.isdigit())
    # This excludes a constant such as the alphabet.
    is_mixed = any(len(run) < 16 * len(_PIECE.findall(run)) for run in runs)
    return " " not in word and (is_mixed or _looks_random(word, 12) or _HEXADECIMAL.search(word) is not None)


def is_secret(name: str, value: str, may_be_words: bool = True) -> bool:
    """Whether `value` is a secret, given its name.

    With `may_be_words`, even plain words count as a secret under a name such as `password`.
    """
    if len(value) < _SHORTEST or _PLACEHOLDER.fullmatch(value):
        return False
    if may_be_words and is_secret_name(name):
        return True
    before, last = ["", "", *_words(name)][-2:]
    if last in ("key", "keys"):
        return before not in ("answer", "answers", "solution") and _looks_like_key(value)
    return hints_at_secret(name) and _looks_like_key(value)


def remember(secrets: Iterable[str | None]) -> None:
    """Keep these values out of this process's messages from now on."""
    _remembered.update(filter(None, secrets))


def scrubbed(text: str, known: Iterable[str | None] = (), suspects: bool = False) -> str:
    """Return `text` with its secrets replaced by `BLANK`.

    A secret is a value that is in `known`, is held by a secret environment variable, has the format of a provider's
    key, or follows a name such as `api_key`. With `suspects`, any word that looks random is replaced too, unless it is
    labelled as a digest, because many keys cannot be recognised in any other way.
    """
    return scrubber(known, suspects)(text)


def scrubbed_message(text: str, suspects: bool = False) -> str:
    """Scrub text that is to be printed or logged. Unlike `scrubbed`, it also removes the values given to `remember`."""
    return scrubbed(text, list(_remembered), suspects)


@functools.lru_cache(1)
def _secret_variables(environment: tuple[tuple[str, str], ...]) -> tuple[str, ...]:
    """Return the values of the secret environment variables. It is cached, since every row of a ledger needs them."""
    return tuple(value for name, value in environment if is_secret(re.sub(".*_TOKEN$", "TOKEN", name), value))


def _known_values(known: Iterable[str | None]) -> list[str]:
    """Return the known secrets with the longest first, since one may contain another."""
    named = _secret_variables(tuple(os.environ.items()))
    return sorted({value for value in (*known, *named) if value and len(value) >= _SHORTEST}, key=len, reverse=True)


def scrubber(known: Iterable[str | None], suspects: bool = False) -> Callable[..., str]:
    """Return a function that does what `scrubbed` does, for use on many texts.

    Its `before` argument is the text that precedes the one to scrub, which may label it as a digest.
    """
    values = _known_values(known)

    def scrub(text: str, before: str = "") -> str:
        for value in values:
            text = text.replace(value, BLANK)
        if may_hold_secrets(text):
            text = SHAPES.sub(BLANK, PRIVATE_KEY.sub(BLANK, text))
            for value in {pair["value"] for pair in _PAIR.finditer(text) if _is_secret_pair(pair)}:
                text = text.replace(value, BLANK)
        return _WORD_LIKE.sub(lambda word: _blank_suspect(word, before), text) if suspects else text

    return scrub


def _is_secret_pair(pair: re.Match[str]) -> bool:
    """In prose a name such as `password` is often followed by an ordinary word, so a bare value needs a digit."""
    name, is_spaced = pair["name"], not pair[0][len(pair["name"]) :].strip()
    if is_spaced and not name.startswith("--"):
        return is_secret(name, pair["value"], may_be_words=False)
    return is_secret(name.lstrip("-"), pair["value"], bool(pair["quote"] or re.search(r"\d", pair["value"])))


def _blank_suspect(word: re.Match[str], before: str) -> str:
    if not (hexadecimal := _HEXADECIMAL.search(word[0])):
        return BLANK if _looks_random(word[0], 16) else word[0]
    end = word.start() + hexadecimal.start()
    before = (before + word.string[max(end - 60, 0) : end])[-60:].rpartition("\n")[2]
    is_number = len(set(hexadecimal[0])) < 6 or hexadecimal[0].isdigit()
    return word[0] if is_number or _DIGEST_WORD.search(before.lower()) else BLANK


def _map_strings(value: Any, change: Callable[[str, str], str], name: str = "") -> Any:
    """Return JSON data with each string replaced by `change(nearest key, string)`."""
    if isinstance(value, dict):
        return {key: _map_strings(item, change, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change, name) for item in value]
    return change(name, value) if isinstance(value, str) else value


def blanked(settings: Any) -> Any:
    """Return JSON settings with their secrets blanked. Any value under a name such as `api_key` counts as a secret."""

    def by_name(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: BLANK if item and is_secret_name(str(key)) else by_name(item) for key, item in value.items()}
        return [by_name(item) for item in value] if isinstance(value, list) else value

    scrub = scrubber(())
    return _map_strings(by_name(settings), lambda name, text: BLANK if is_secret(name, text) else scrub(text))


def scrubbed_result(result: Any) -> Any:
    """A check's result or a log's event, as JSON data, with `scrubbed_message` applied to all its text."""
    scrub = scrubber(list(_remembered))
    return _map_strings(result, lambda name, text: BLANK if is_secret(name, text, False) else scrub(text))


def without_credentials(rows: Any) -> Any:
    """Blank the cells of data that consist of nothing but a key. Other text is kept, since tasks may mention keys."""
    values = _known_values(())

    def cell(name: str, text: str) -> str:
        is_key = text in values or SHAPES.fullmatch(text.removeprefix("Bearer "))
        return BLANK if is_key or (is_secret_name(name) and is_secret(name, text, may_be_words=False)) else text

    return _map_strings(rows, cell)
