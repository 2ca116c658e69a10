"""Redacting secrets from logs and command lines.

Nothing depends on the values there, so a value is redacted if its name merely hints at a secret.
"""

import re
from collections.abc import Sequence

from vouchrl.core.secrets import BLANK, PRIVATE_KEY, SHAPES, hints_at_secret, may_hold_secrets

TUNING = ("NCCL_", "RCCL_", "GLOO_", "UCX_", "FI_", "CUDA_", "ROCR_", "HIP_", "HSA_")
"""The prefixes of the environment variables that affect a fabric's speed."""

_HARMLESS = re.compile(rf"|yes|no|true|false|on|off|ok|none|null|unknown|(?:en|dis)abled|[01]|{BLANK}", re.IGNORECASE)
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_NAMED = re.compile(r"""(?<![\w.-])(-{0,2})([A-Za-z][\w.-]{2,99})(\\?["']\s*:\s*| ?= ?|: +|\t+| +)""")
_QUOTED = re.compile(rf"""{_STRING}|'[^'\n]*'|\\"(?:[^"\\\n])*\\\"""")
_WORD = re.compile(r"(?:[Bb]earer +|[Bb]asic +)?\S*")
_DUMP_PREFIX = re.compile(r"(?:\S*[\d:|>\]+] *)?\s*(?:\S*[:|>\]+] *)?(?:export |declare -x )?")
_KUBERNETES = re.compile(r"(name: *(\w{3,100})\s+value: *)(.+)")
_ENVIRONMENT = re.compile(rf'"env"\s*:\s*\[(?:\s*{_STRING}\s*,?)*+')


class Redactor:
    def __init__(self) -> None:
        self.found: set[str] = set()
        """The names or kinds of the secrets that it has taken out."""

    def text(self, text: str) -> str:
        """Return `text` with its secrets redacted. Valid JSON stays valid."""
        if not may_hold_secrets(text) and '"env"' not in text:
            return text
        text = PRIVATE_KEY.sub(lambda _: self._blank("a private key"), text)
        text = _KUBERNETES.sub(lambda m: m[1] + self._blank(m[2]) if hints_at_secret(m[2]) else m[0], text)
        text = _ENVIRONMENT.sub(lambda dump: re.sub(_STRING, self._variable, dump[0]), text)
        return "\n".join(self._line(line) if may_hold_secrets(line) else line for line in text.split("\n"))

    def command(self, words: Sequence[str]) -> list[str]:
        flags = ["", *(word if re.fullmatch(r"--[\w-]+", word) else "" for word in words)]
        return [
            self._blank(flag) if hints_at_secret(flag, last_word_only=True) else self.text(word)
            for flag, word in zip(flags, words, strict=False)
        ]

    def _blank(self, name: str) -> str:
        self.found.add(name)
        return BLANK

    def _variable(self, entry: re.Match[str]) -> str:
        """Redact one variable. nccl-tests' JSON holds the whole environment, in which any value may be a secret."""
        name, equals, value = entry[0][1:-1].partition("=")
        if not equals or name.startswith(TUNING) or _HARMLESS.fullmatch(value):
            return entry[0]
        return f'"{name}={self._blank(name if hints_at_secret(name) else "the rest of the environment")}"'

    def _line(self, line: str) -> str:
        kept, place = [], 0
        strings = (found.span() for found in re.finditer(_STRING, line))
        string = (0, 0)
        for named in _NAMED.finditer(line):
            dashes, name, sign = named.groups()
            is_loose = "=" not in sign and not sign.startswith(("\\", '"', "'"))  # it may be prose, or a host's prefix
            if named.start() < place or (sign.startswith(" ") and is_loose and dashes != "--"):
                continue
            if not hints_at_secret(name, last_word_only=is_loose):
                continue
            while string[1] <= named.end():
                string = next(strings, (len(line), len(line) + 1))
            is_in_string = string[0] < named.start()
            start, end = named.end(), string[1] - 1 if is_in_string else len(line)
            is_dump = named.start() < 200 and _DUMP_PREFIX.fullmatch(line, 0, named.start())
            if quoted := _QUOTED.match(line, start, end):
                mark = 1 + quoted[0].startswith("\\")
                start, end = start + mark, quoted.end() - mark
            elif "=" not in sign and not is_loose:
                continue  # in JSON, a number or an object
            elif dashes or not (is_dump or (is_in_string and string[0] + 1 == named.start())):
                end = word.end() if (word := _WORD.match(line, start, end)) else end
            if not _HARMLESS.fullmatch(line[start:end].strip()):
                kept += [line[place:start], self._blank(name)]
                place = end
        return SHAPES.sub(lambda _: self._blank("a token or password, by its shape"), "".join([*kept, line[place:]]))
