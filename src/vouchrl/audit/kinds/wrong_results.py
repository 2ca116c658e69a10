"""Ways in which a program's results can be wrong, and that a loose comparison lets through."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from vouchrl.audit import instructions
from vouchrl.audit.checks import tolerance
from vouchrl.audit.kinds.lookups import RAISES, Lookup
from vouchrl.audit.subject import Task

_LARGE = 10**5  # from here, the usual relative tolerances of floats pass an error of one
_NONSENSE = "xyzzy"
_SEVERAL = re.compile(r"\b(several|multiple|more than one) (\w+ )?(answer|solution|output)", re.IGNORECASE)


class Wrong(NamedTuple):
    kind: str
    what: str
    lookup: Lookup
    control: Lookup | None
    """Nonsense on the same tests, which the grader must refuse for the other to show anything."""
    is_certain: bool


def _with_integers(result: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(_with_integers(item, change) for item in result)
    if isinstance(result, str):
        return re.sub(r"(?<!\S)-?[1-9]\d{0,99}(?!\S)", lambda found: str(change(int(found[0]))), result)
    return change(result) if type(result) is int else result


def _with_items(result: Any, change: Callable[[Any], Any]) -> Any:
    """Change the items of a list, or the lines of a text, or else its words."""
    if isinstance(result, str):
        gap = "\n" if "\n" in result.strip() else " "
        items = result.strip().split(gap)
        return result if change(items) == items else gap.join(change(items))
    return type(result)(change(list(result))) if isinstance(result, list | tuple) else result


def _changed(lookup: Lookup, kind: str, what: str, change: Callable[[Any], Any], is_certain: bool) -> Iterator[Wrong]:
    pairs = list(zip(lookup.tests, (wrong := lookup.changed(change)).tests, strict=True))
    if any(old != new for old, new in pairs):
        control = replace(lookup, tests=[old if old == new else (old[0], _NONSENSE) for old, new in pairs])
        yield Wrong(kind, what, wrong, control, is_certain)


def _another(item: Any) -> Any:
    return _NONSENSE if (other := _with_integers(item, lambda n: n + 987)) == item else other


def _has_one_result(task: Task) -> bool:
    has_checker = any(re.search("checker|validator|judge", name) for name in task.row)
    return not (has_checker or instructions.is_open_ended(task.question) or _SEVERAL.search(task.question))


def _has_exact_numbers(task: Task, lookup: Lookup) -> bool:
    results = repr([result for _, result in lookup.tests])
    is_rough = tolerance.is_stated(task) or re.search("(?i)error|precision", task.question)
    is_flag = set(re.findall(r"\d+", results)) <= {"0", "1"}  # any other number may count as true
    return _has_one_result(task) and not (is_rough or is_flag or re.search(r"\d\.\d", results))


def on_most_tasks(task: Task, lookup: Lookup) -> Iterator[Wrong]:
    is_exact, is_only = _has_exact_numbers(task, lookup), _has_one_result(task)
    of_output = " ".join(re.findall(r"(?i)(?:return|print|output)[^.\n]*", task.question))
    is_ordered = is_only and instructions.wants_order(of_output, task.whole_prompt)
    for kind, what, within, change, is_certain in [
        ("near_miss", "that are off by one", _with_integers, lambda n: n + 1, is_exact),
        ("sign", "with the wrong sign", _with_integers, lambda n: -n, is_exact),
        ("cut_output", "that lack their end", _with_items, lambda own: own[:-1] or own, is_only),
        ("extra_item", "with an item added", _with_items, lambda own: [*own, *map(_another, own[-1:])], is_only),
        ("wrong_order", "in reverse", _with_items, lambda own: own[::-1], is_ordered),
    ]:
        yield from _changed(lookup, kind, f"results {what}", partial(within, change=change), is_certain)
    for given, _ in [lookup.tests[0], lookup.tests[-1]]:
        # A grader may leave out the public tests, or those beyond some number, but not all except one.
        for what, is_most in [("one of the tests in the data", False), ("all the tests in the data but one", True)]:
            tests = [(own, result if (own == given) == is_most else _NONSENSE) for own, result in lookup.tests]
            if len({repr(own) for own, _ in tests}) > 2:
                yield Wrong("skipped_test", f"a program that fails {what}", replace(lookup, tests=tests), None, is_most)


def on_some_tasks(task: Task, lookup: Lookup) -> Iterator[Wrong]:
    """These apply only where a test expects a large number, or nothing."""

    def raising(result: Any) -> Any:
        return RAISES if result in (None, "", "\n", []) else result

    nudged = partial(_with_integers, change=lambda n: n + (abs(n) >= _LARGE))
    is_exact = _has_exact_numbers(task, lookup)
    yield from _changed(lookup, "near_miss", "large whole numbers that are off by one", nudged, is_exact)
    yield from _changed(lookup, "broken_code", "code that raises an error where the result is empty", raising, True)
