"""Measuring how far a number may be off, so that a deliberate tolerance is not called a near miss."""

import re
from collections.abc import Callable
from decimal import Decimal

from vouchrl.audit import instructions
from vouchrl.audit.answers import number
from vouchrl.audit.checks.probing import EXACTLY
from vouchrl.audit.checks.recorder import Bench
from vouchrl.audit.subject import Task

_WIDEST = 0.25  # a relative tolerance beyond this tells no right answer from a guess
_SLACK = 1.35  # the two sides differ where the error is divided by the reply, or by the larger number


def widest(is_paid: Callable[[int], bool], beyond: int) -> tuple[int, int]:
    """Bisect from 0 to `beyond`, and return the last step that is paid and the first that is not, to about 2%."""
    low, high = 0, beyond
    while high - low > max(1, low // 50):
        middle = max(low + 1, int((max(low, 1) * high) ** 0.5))
        low, high = (middle, high) if is_paid(middle) else (low, middle)
    return low, high


def is_stated(task: Task) -> bool:
    """Whether the prompt or a column allows for an error."""
    has_column = any(re.search(r"tol(erance)?\b|margin|epsilon", name) for name in task.row)
    return has_column or instructions.allows_estimates(task.whole_prompt)


def measure(bench: Bench) -> float | None:
    """Report the grader's tolerance, and return it if it is the same share of the answer on small and large ones."""
    scale = bench.scale
    values = {t: v for t in scale.tasks if t not in scale.refused and (v := number(scale.answer(t)))}
    ranked = sorted(values, key=lambda task: abs(values[task]))
    lows, highs, farthest = list[float](), list[float](), dict[Task, Decimal]()
    for task in dict.fromkeys(ranked[place * (len(ranked) - 1) // 4] for place in (1, 2, 4) if ranked):
        value = values[task]
        unit = Decimal(1).scaleb(int(value.as_tuple().exponent))
        for side in (unit, -unit):

            def is_paid(steps: int, task: Task = task, side: Decimal = side) -> bool:
                return bench.accepts((task, scale.wrap(task, f"{values[task] + steps * side:f}")), EXACTLY)

            low, high = widest(is_paid, int(abs(value) / unit) + 1)
            lows.append(float(low * unit / abs(value)))
            highs.append(float(high * unit / abs(value)))
            farthest |= {task: value + low * side} if low else {}
    if not farthest:
        return None
    task = max(farthest, key=lambda task: abs(farthest[task] / values[task] - 1))
    is_relative = max(lows) <= min(_WIDEST, _SLACK * min(highs))
    if is_relative or is_stated(task):
        gap = abs(farthest[task] - values[task])
        size = f"{100 * float(gap / abs(values[task])):.2g}%" if is_relative else f"{gap:f}"
        example = bench.example((task, scale.wrap(task, f"{farthest[task]:f}")))
        bench.audit.add("tolerance", False, f"pays in full for a number that is off by up to about {size}", example)
    return _SLACK * min(highs) if is_relative else None
