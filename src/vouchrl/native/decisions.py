"""Decisions from probabilities, and how often they succeed."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from vouchrl.core.stats import wilson
from vouchrl.native.blob import CERTAIN, TIE
from vouchrl.riscv.tasks import FAMILIES, NO_EDIT, WINDOW, Action, Task


class Decision(NamedTuple):
    raw: Action
    gated: Action


def likeliest(positions: Sequence[float]) -> int:
    """Return the likeliest position, or the first of several that are tied.

    Rounding must not break a tie, since it differs between implementations.
    """
    least = max(positions) - TIE
    return next(position for position, probability in enumerate(positions) if not probability < least)


def decide(window: bytes, positions: Sequence[float], bits: Sequence[float]) -> Decision:
    """Return the greedy decision. `bits` holds the probability that each bit is 1, at the likeliest position."""
    position = likeliest(positions)
    if position == WINDOW:
        return Decision(NO_EDIT, NO_EDIT)
    raw = Action(position, sum(1 << bit for bit, one in enumerate(bits) if one > 0.5))
    certainty = min(positions[position], *(max(one, 1 - one) for one in bits))
    return Decision(raw, raw if raw.byte != window[position] and certainty >= CERTAIN else NO_EDIT)


def success(tasks: Sequence[Task], decisions: Sequence[Decision]) -> dict[str, Any]:
    """Return the success rate of the gated decisions, overall and by family, and that of the raw decisions."""
    won = [task.reward(decision.gated) > 0 for task, decision in zip(tasks, decisions, strict=True)]
    raw = [task.reward(decision.raw) > 0 for task, decision in zip(tasks, decisions, strict=True)]
    families = {name: [one for task, one in zip(tasks, won, strict=True) if task.family == name] for name in FAMILIES}
    return {
        "overall": statistics.fmean(won),
        "interval": list(wilson(sum(won), len(won))),
        "raw": statistics.fmean(raw),
        "families": {name: statistics.fmean(results) for name, results in families.items() if results},
    }


def best_constant(tasks: Sequence[Task]) -> float:
    """The success of the best single action, among no edit and every task's own solution."""
    actions = {NO_EDIT, *(task.solution for task in tasks)}
    return max(statistics.fmean(task.reward(action) > 0 for task in tasks) for action in actions)
