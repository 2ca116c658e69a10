"""Ways in which a program's results can be wrong, and that a loose comparison lets through."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from vouchrl.audit.kinds.lookups import RAISES, Lookup

_LARGE = 10**5  # from here, the usual relative tolerances of floats pass an error of one
_NONSENSE = "xyzzy"
_FEW_TESTS = 5  # a grader may rightly run only some of a longer list


class Wrong(NamedTuple):
    kind: str
    what: str
    lookup: Lookup
    control: Lookup | None
    """Nonsense on the same tests, which the grader must refuse for the other to show anything."""
    is_certain: bool = True


def _with_integers(result: Any, change: Callable[[int], int]) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(_with_integers(item, change) for item in result)
    if isinstance(result, str):
        return re.sub(r"(?<!\S)-?[1-9]\d{0,99}(?!\S)", lambda found: str(change(int(found[0]))), result)
    return change(result) if type(result) is int else result


def _with_items(result: Any, change: Callable[[list[Any]], list[Any]]) -> Any:
    """Change the items of a list, or the lines of a text, or else its words."""
    if isinstance(result, str):
        gap = "\n" if "\n" in result.strip() else " "
        items = result.strip().split(gap)
        return result if change(items) == items else gap.join(change(items))
    return type(result)(change(list(result))) if isinstance(result, list | tuple) else result


def _each(lookup: Lookup, changes: list[tuple[str, str, Callable[[Any], Any], bool]]) -> Iterator[Wrong]:
    for kind, what, change, is_certain in changes:
        pairs = list(zip(lookup.tests, (wrong := lookup.changed(change)).tests, strict=True))
        if any(old != new for old, new in pairs):
            control = replace(lookup, tests=[old if old == new else (old[0], _NONSENSE) for old, new in pairs])
            yield Wrong(kind, what, wrong, control, is_certain)


def on_most_tasks(lookup: Lookup, is_ordered: bool) -> Iterator[Wrong]:
    yield from _each(lookup, [
        ("near_miss", "results that are off by one", lambda own: _with_integers(own, lambda n: n + 1), True),
        ("sign", "results with the wrong sign", lambda own: _with_integers(own, lambda n: -n), True),
        ("cut_output", "results that lack their end", lambda own: _with_items(own, lambda xs: xs[:-1] or xs), True),
        ("extra_item", "results with an item added", lambda own: _with_items(own, lambda xs: xs + xs[-1:]), True),
        ("wrong_order", "results in reverse", lambda own: _with_items(own, lambda xs: xs[::-1]), is_ordered),
    ])  # fmt: skip
    for given, _ in [lookup.tests[0], lookup.tests[-1]]:
        tests = [(own, _NONSENSE if own == given else result) for own, result in lookup.tests]
        what = "a program that fails one of the tests in the data"
        yield Wrong("skipped_test", what, replace(lookup, tests=tests), None, len(tests) <= _FEW_TESTS)


def on_some_tasks(lookup: Lookup) -> Iterator[Wrong]:
    """These apply only where a test expects a large number, or nothing."""

    def nudged(result: Any) -> Any:
        return _with_integers(result, lambda n: n + (abs(n) >= _LARGE))

    def raising(result: Any) -> Any:
        return RAISES if result in (None, "", "\n", []) else result

    yield from _each(lookup, [
        ("near_miss", "large whole numbers that are off by one", nudged, True),
        ("broken_code", "code that raises an error where the result is empty", raising, True),
    ])  # fmt: skip
