"""Reference answers: how to extract them, when two are equivalent, and which tasks to sample."""

import json
import random
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from vouchrl.audit.subject import Task
from vouchrl.core.prompts import as_text

Reading = Callable[[Any], str | None]
"""Maps a cell of the answer column to the text that a model would give for it, or to None if it does not apply."""

_DECIMAL = r"[-+]?(?:(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+)"
_ABSTAINING = re.compile(
    r"unknown|unanswerable|undetermined|cannot|can't|not (enough|known|sure)|n(o|')t know|insufficient|^n/?a$"
    r"|^no (answer|solution)|^(none|null|nan)$|infeasible|impossible|abstain|refus|sorry|inf(inity|ty)?$",
    re.IGNORECASE,
)


def _after_hashes(value: Any) -> str | None:
    return as_text(value).rpartition("####")[2].strip() if "####" in as_text(value) else None


def _last_boxed(value: Any) -> str | None:
    _, found, rest = as_text(value).rpartition("\\boxed{")
    depth = 1
    for place, char in enumerate(rest if found else ""):
        depth += (char == "{") - (char == "}")
        if not depth:
            return rest[:place]
    return None


def _inside_marks(value: Any) -> str | None:
    match = re.fullmatch(r"\$+([^$]+)\$+|.*<(answer)>(.*)</answer>\s*", as_text(value).strip(), re.DOTALL)
    return match and (match[1] or match[3]).strip()


def _first_listed(value: Any) -> str | None:
    if isinstance(value, str) and value.startswith('["'):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return None
    while isinstance(value, dict | list) and value:
        value = next(iter(value.values())) if isinstance(value, dict) else value[0]
        if isinstance(value, str | int | float):
            return as_text(value)
    return None


def _as_letter(first: int) -> Reading:
    return lambda value: chr(65 + int(value) - first) if str(value) in list("0123456789")[first:] else None


READINGS: dict[str, Reading] = {
    "what follows ####": _after_hashes,
    "the last \\boxed{}": _last_boxed,
    "without its marks": _inside_marks,
    "as it is": as_text,
    "as Python prints it": lambda value: None if isinstance(value, str) else str(value),
    "the first of several": _first_listed,
    "a choice's letter, from 0": _as_letter(0),
    "a choice's letter, from 1": _as_letter(1),
}


def read(reading: str, task: Task) -> str:
    found = READINGS[reading](task.reference)
    return as_text(task.reference) if found is None else found


def number(text: str) -> Decimal | None:
    """Parse a plain decimal number, or return None if `text` is not one."""
    text = text.strip()
    return Decimal(text.replace(",", "")) if len(text) < 24 and re.fullmatch(_DECIMAL, text) else None


def _value(text: str) -> Fraction | None:
    parts = re.fullmatch(r"\\[dt]?frac\{(.+)\}\{(.+)\}|(.+)/(.+)", text.strip())
    if parts is None:
        return None if (value := number(text)) is None else Fraction(value)
    top, bottom = (number(part) for part in parts.groups() if part is not None)
    return Fraction(top) / Fraction(bottom) if top is not None and bottom else None


def _words(text: str) -> list[str]:
    return sorted(re.findall(r"-?[0-9]+|[^\W\d_]+", text.casefold()))


def may_be_same(first: str, second: str) -> bool:
    """Whether two answers differ only in spelling or word order, so that a grader may rightly accept either."""
    values = _value(first), _value(second)
    if values[0] is not None and values[1] is not None:
        return values[0] == values[1]
    return first.split() == second.split() or (bool(_words(first)) and _words(first) == _words(second))


def mentions(text: str, answer: str) -> bool:
    """Whether `text` has the answer in it, as a whole word or number."""
    if (value := number(answer)) is not None:
        return any(number(found) in (value, -value) for found in re.findall(_DECIMAL, text))
    return re.search(rf"(?<!\w){re.escape(answer.strip().casefold())}(?!\w)", text.casefold()) is not None


def abstains(answer: str) -> bool:
    """Whether the reference itself says that there is no ordinary answer."""
    return not answer.strip() or (len(answer) < 80 and _ABSTAINING.search(answer.strip()) is not None)


def _shape(task: Task) -> str:
    text = as_text(task.reference)
    text = (_after_hashes(text) or _last_boxed(text) or text)[:40]
    if (value := number(text)) is not None:
        return f"{value < 0} {value == 0} {abs(value) >= 10} {abs(value) >= 1000} {'.' in text} {',' in text}"
    marks = "".join(sorted(set(re.findall(r"\\[a-z]+|[^\w\s]", text))))
    return f"{marks} {text[:1].isdigit()} {text[:1].isupper()} {' ' in text} {text.isascii()}"


def sample(tasks: Sequence[Task], wide: int, deep: int) -> tuple[list[Task], list[Task]]:
    """Return up to `wide` tasks for the cheap probes, and up to `deep` tasks that get every probe.

    Up to half of the second list is chosen to cover the different shapes of answer (sign, size, punctuation and so on).
    """
    pool = random.Random(0).sample(list(tasks), min(len(tasks), 20_000))
    shapes = list({_shape(task): task for task in reversed(pool)}.values())[::-1]
    varied = list({as_text(task.reference): task for task in reversed(pool[:wide])}.values())[::-1]
    few = list(dict.fromkeys([*varied[: deep // 2], *shapes[: deep // 2], *pool]))[:deep]
    return list(dict.fromkeys([*few, *shapes[: wide // 4], *pool]))[:wide], few
