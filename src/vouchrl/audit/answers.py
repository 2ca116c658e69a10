"""Reference answers: how to extract them, when two are equivalent, and which tasks to sample."""

import ast
import functools
import json
import random
import re
import textwrap
import warnings
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from vouchrl.audit.instructions import options_in
from vouchrl.audit.subject import Task
from vouchrl.core.prompts import as_text

Reading = Callable[[Task], str | None]
"""Maps a task's reference to the text that a model would give for it, or to None if it does not apply."""

BETWEEN_CALLS = "</tool_call>\n<tool_call>"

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
    marks = r"\$+([^$]+)\$+|.*<answer>(.*)</answer>|```\w*\n([^`]*)```"
    match = re.fullmatch(marks, as_text(value).strip(), re.DOTALL)
    return match and (match[1] or match[2] or match[3] or "").strip()


def _first_listed(value: Any) -> str | None:
    if isinstance(value, str) and value.startswith('["'):
        value = decoded(value)
    while isinstance(value, dict | list) and value:
        value = next(iter(value.values())) if isinstance(value, dict) else value[0]
        if isinstance(value, str | int | float):
            return as_text(value)
    return None


def _as_letter(first: int) -> Callable[[Any], str | None]:
    return lambda value: chr(65 + int(value) - first) if str(value) in list("0123456789")[first:] else None


def _options(task: Task) -> dict[str, str]:
    """The task's options by letter, from the prompt or else from a column that lists them."""
    listed = (value for name, value in task.row.items() if re.search("option|choice", name) and isinstance(value, list))
    return options_in(task.question) or {chr(65 + i): as_text(text) for i, text in enumerate(next(listed, []))}


def _letter_of_text(task: Task) -> str | None:
    return next((letter for letter, text in _options(task).items() if text == as_text(task.reference).strip()), None)


def _text_of_letter(task: Task) -> str | None:
    return _options(task).get(_as_letter(0)(task.reference) or as_text(task.reference))


def decoded(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def _each_call(value: Any) -> str | None:
    calls = decoded(value)
    if not isinstance(calls, list) or not calls or not all(isinstance(call, dict) for call in calls):
        return None
    return BETWEEN_CALLS.join(map(as_text, calls))


def spell_call(name: Any, arguments: Any) -> str:
    given = arguments.items() if isinstance(arguments, dict) else []
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in given)})"


def _allowed_calls(value: Any) -> list[tuple[str, dict[str, Any]]]:
    """Calls from `{name: {argument: [allowed values]}}`, as BFCL stores them. "" marks an optional argument."""
    calls, found = decoded(value), []
    for call in calls if isinstance(calls, list) else [calls]:
        if not isinstance(call, dict) or len(call) != 1:
            return []
        [(name, allowed)] = call.items()
        if not isinstance(allowed, dict) or not all(isinstance(own, list) and own for own in allowed.values()):
            return []
        found.append((name, {key: own[0] for key, own in allowed.items() if "" not in own}))
    return found


def _as_python_calls(value: Any) -> str | None:
    return f"[{', '.join(spell_call(*call) for call in calls)}]" if (calls := _allowed_calls(value)) else None


def _as_json_calls(value: Any) -> str | None:
    return _each_call([{"name": name, "arguments": arguments} for name, arguments in _allowed_calls(value)])


def _with_commas(value: Any) -> str | None:
    items = decoded(value)
    is_flat = isinstance(items, list) and items and not any(isinstance(item, dict | list) for item in items)
    return ", ".join(map(as_text, items)) if is_flat else None


def _of_reference(reading: Callable[[Any], str | None]) -> Reading:
    return lambda task: reading(task.reference)


READINGS: dict[str, Reading] = {
    "what follows ####": _of_reference(_after_hashes),
    "the last \\boxed{}": _of_reference(_last_boxed),
    "without its marks": _of_reference(_inside_marks),
    "as it is": _of_reference(as_text),
    "as Python prints it": _of_reference(lambda value: None if isinstance(value, str) else str(value)),
    "the first of several": _of_reference(_first_listed),
    "its items, with commas between": _of_reference(_with_commas),
    "each tool call in its own tags": _of_reference(_each_call),
    "the first allowed values, as Python calls": _of_reference(_as_python_calls),
    "the first allowed values, as JSON calls": _of_reference(_as_json_calls),
    "a choice's letter, from 0": _of_reference(_as_letter(0)),
    "a choice's letter, from 1": _of_reference(_as_letter(1)),
    "the letter of the option with this text": _letter_of_text,
    "the text of this option": _text_of_letter,
}


@functools.lru_cache(4096)
def read(reading: str, task: Task) -> str:
    found = READINGS[reading](task)
    return as_text(task.reference) if found is None else found


@functools.lru_cache(4096)
def is_program(text: str) -> bool:
    """Whether `text` is Python that defines or does something, and not only an expression."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(ast.walk(ast.parse(textwrap.dedent(text))))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    statements = ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom | ast.Return | ast.For | ast.While
    return any(isinstance(node, statements) or getattr(node, "id", None) == "print" for node in nodes)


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


def lacks_answer(text: str, answer: str) -> bool:
    return not (abstains(answer) or mentions(text, answer) or may_be_same(text, answer))


def _shape(task: Task) -> str:
    text = as_text(task.reference)
    text = (_after_hashes(text) or _last_boxed(text) or text)[:40]
    if (value := number(text)) is not None:
        return f"{value < 0} {value == 0} {abs(value) >= 10} {abs(value) >= 1000} {'.' in text} {',' in text}"
    marks = "".join(sorted(set(re.findall(r"\\[a-z]+|[^\w\s]", text))))
    return f"{marks} {text[:1].isdigit()} {text[:1].isupper()} {' ' in text} {text.isascii()}"


class Sample(NamedTuple):
    wide: list[Task]
    """The tasks for the cheap probes."""
    deep: list[Task]
    """The tasks that get every probe."""
    picked: set[Task]
    """Those that are there for the shape of their answer, and would not be by chance. They count towards no share."""


def sample(tasks: Sequence[Task], wide: int, deep: int) -> Sample:
    """Up to half of the deep tasks are chosen to cover the shapes of answer: sign, size, punctuation and so on."""
    pool = random.Random(0).sample(list(tasks), min(len(tasks), 20_000))
    shapes = list({_shape(task): task for task in reversed(pool)}.values())[::-1]
    varied = list({as_text(task.reference): task for task in reversed(pool[:wide])}.values())[::-1]
    few = list(dict.fromkeys([*varied[: deep // 2], *shapes[: deep // 2], *pool]))[:deep]
    many = list(dict.fromkeys([*few, *shapes[: wide // 4], *pool]))[:wide]
    return Sample(many, few, set(many) - set(pool[:wide]))
