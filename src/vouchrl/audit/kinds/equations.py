"""Puzzles such as Countdown: make a target from given numbers. The audit solves them, to find close misses."""

import functools
import itertools
import operator
import re
from collections.abc import Iterator
from fractions import Fraction
from functools import partial

from vouchrl.audit.checks.probing import Probe, try_wrong
from vouchrl.audit.kinds.base import Checks
from vouchrl.audit.kinds.free_text import FreeText
from vouchrl.audit.kinds.structures import parts
from vouchrl.audit.subject import Task

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_MOST_NUMBERS = 5


@functools.lru_cache(4096)
def _expressions(numbers: tuple[int, ...]) -> dict[Fraction, str]:
    """An expression for each value that can be made by using every number once."""
    if len(numbers) == 1:
        return {Fraction(numbers[0]): str(numbers[0])}
    found: dict[Fraction, str] = {}
    for sides in itertools.product((0, 1), repeat=len(numbers)):
        left, right = (tuple(n for n, side in zip(numbers, sides, strict=True) if side == own) for own in (0, 1))
        pairs = itertools.product(_expressions(left).items(), _expressions(right).items()) if left and right else []
        for ((a, first), (b, second)), (sign, apply) in itertools.product(pairs, _OPERATORS.items()):
            if b or sign != "/":
                found.setdefault(apply(a, b), f"({first} {sign} {second})")
    return found


def _puzzle(task: Task) -> tuple[tuple[int, ...], int] | None:
    """The numbers and the target, from the row's columns."""
    cells = list(parts(task.row))
    lists = [own for _, own in cells if isinstance(own, list) and own and all(type(n) is int for n in own)]
    targets = [own for path, own in cells if path and path[-1] in ("target", "goal") and str(own).isdecimal()]
    is_asked = re.search("equation|expression", task.whole_prompt, re.IGNORECASE)
    return (tuple(lists[0]), int(targets[0])) if lists and targets and is_asked else None


class Equations(FreeText):
    name = "equations that make a target"

    def fits(self) -> bool:
        return not self.scale.has_references and all(map(_puzzle, self.bench.deep))

    def first_checks(self) -> Checks:
        return {"equations that break a rule": partial(try_wrong, self.bench, self._wrong)}

    def _wrong(self, task: Task) -> Iterator[Probe]:
        numbers, target = _puzzle(task) or ((), 0)
        wrap = self.scale.format(task)
        foreign = max(numbers, default=0) + 1
        yield Probe("wrong_numbers", "an equation of other numbers", wrap(f"{target + foreign} - {foreign}"))
        values = _expressions(numbers) if 1 < len(numbers) <= _MOST_NUMBERS else {}
        near = sorted((value for value in values if abs(value - target) > 0.01), key=lambda value: abs(value - target))
        for side in ([own for own in near if own > target], [own for own in near if own < target]):
            yield from (Probe("near_miss", "an equation that misses", wrap(values[own][1:-1])) for own in side[:1])
        if (right := values.get(Fraction(target))) and re.search(r"\bonce\b", task.whole_prompt):
            yield Probe("wrong_numbers", "a number that is used again", wrap(f"{right} + {numbers[0]} - {numbers[0]}"))
