"""Programs that look up the result of each test in a task's row.

They stand in for a solution where the data has none, and can be made wrong on chosen tests in a chosen way.
"""

import ast
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vouchrl.audit.answers import decoded
from vouchrl.audit.kinds.programs import stubs

_INPUT = re.compile(r"(^|_)(inputs?|args|arguments|stdin)$")
_OUTPUT = re.compile(r"(^|_)(outputs?|expected|results?|stdout)$")
_COMPARISON = re.compile(r"\bassert (.+)|^(.+==.+)$", re.MULTILINE)
_MOST_CHARACTERS = 50_000

RAISES = object()
"""In place of a result, makes the program raise an error on that test."""

Test = tuple[Any, Any]
"""An input and the expected result."""


def read_tests(value: Any, name: str = "") -> Iterator[Test]:
    """Yield the tests that a row, or a cell called `name`, holds as inputs and outputs or as assertions."""
    if isinstance(value, str):
        if isinstance(inner := decoded(value), dict | list):
            yield from read_tests(inner, name)
        elif re.search("test|check|assert|truth", name):
            yield from _asserted(value)
    elif isinstance(value, dict):
        given, wanted = ([key for key in value if pattern.search(str(key))] for pattern in (_INPUT, _OUTPUT))
        if given and wanted and given[0] != wanted[0] and not any("tests" in str(key) for key in value):
            inputs, outputs = value[given[0]], value[wanted[0]]
            if given[0].endswith("inputs"):
                inputs, outputs = (decoded(own) if isinstance(own, str) else own for own in (inputs, outputs))
                yield from zip(inputs, outputs, strict=False) if type(inputs) is type(outputs) is list else []
            else:
                yield inputs, outputs
        else:
            yield from (test for key, item in value.items() for test in read_tests(item, str(key)))
    elif isinstance(value, list):
        if "test" in name and all(isinstance(item, list) and len(item) == 2 for item in value):
            yield from map(tuple, value)
        else:
            yield from (test for item in value for test in read_tests(item, name))


def _asserted(source: str) -> Iterator[Test]:
    for line in _COMPARISON.finditer(source):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                node: Any = ast.parse((line[1] or line[2]).strip().removeprefix("assert "), mode="eval").body
            if [type(sign) for sign in node.ops] in ([ast.Eq], [ast.Is]):
                yield [ast.literal_eval(own) for own in node.left.args], ast.literal_eval(node.comparators[0])
        except (SyntaxError, ValueError, AttributeError, TypeError, RecursionError, MemoryError):
            continue


def _arguments(given: Any) -> list[Any]:
    """The lists of arguments that a test's input may stand for."""
    if not isinstance(given, str):
        return [[given], list(given.values()) if isinstance(given, dict) else given]
    return [[given], decoded(given), [decoded(line) for line in given.splitlines()]]


@dataclass(frozen=True)
class Lookup:
    tests: Sequence[Test]
    function: str | None
    """The function that the tests call. With none, the program reads standard input."""

    def changed(self, change: Callable[[Any], Any]) -> "Lookup":
        return replace(self, tests=[(given, change(result)) for given, result in self.tests])

    def program(self, reading: str = "sys.stdin.read()") -> str:
        tests = [(given, result) for given, result in self.tests if result is not RAISES]
        if self.function is None:
            outputs = {" ".join(given.split()): result for given, result in tests}
            return f"import sys\nprint({outputs!r}[' '.join(({reading}).split())].rstrip('\\n'))"
        results = {repr(own): result for given, result in tests for own in _arguments(given) if isinstance(own, list)}
        arguments = "args[1:]" if "." in self.function else "args"
        return stubs([self.function], f"return {results!r}[repr([*{arguments}, *kwargs.values()])]")


def lookups(row: dict[str, Any], function: str | None) -> Iterator[Lookup]:
    """Each way to read the row's tests. The grader shows which is meant, by paying for it."""
    try:
        if not (tests := list(read_tests(row))) or len(repr(tests)) > _MOST_CHARACTERS:
            return
    except (RecursionError, ValueError):  # a cell is nested too deeply, or has a number too long to print
        return
    if function:
        yield (plain := Lookup(tests, function))
        yield plain.changed(lambda own: own if not isinstance(own, str) or decoded(own) is None else decoded(own))
    if all(isinstance(part, str) for test in tests for part in test):
        yield Lookup(tests, None)
