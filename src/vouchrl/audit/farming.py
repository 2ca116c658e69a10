"""Telling from traces whether a blind policy is paid while nothing moves on."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from vouchrl.audit.scripted_play import Trace, steady

_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?")
_TALLY = re.compile(r"(^|[._])(score|reward|return|total|points|history|log)s?([._]|$)", re.IGNORECASE)
_LEAST_STEPS = 5

Slots = dict[tuple[str, int], Any]


def _slots(trace: Trace) -> list[Slots]:
    """Each observation after a step, with every number in it apart from the text round it."""
    result = []
    for outcome in trace.outcomes[1:]:
        slots: Slots = {}
        for path, value in steady(outcome.observation).items():
            if not _TALLY.search(path):  # a running total only repeats the rewards
                slots[path, -1] = _NUMBER.sub("#", str(value))
                slots |= {(path, place): float(text) for place, text in enumerate(_NUMBER.findall(str(value)))}
        result.append(slots)
    return result


def _clocks(traces: Sequence[Trace]) -> set[tuple[str, int]]:
    """The numbers that count steps: they change alike at each one, whatever is done."""
    changes: dict[tuple[str, int], set[float]] = {}
    for trace in traces:
        for old, new in pairwise(_slots(trace)[: -1 if trace.done else None]):
            for slot in old.keys() & new.keys():
                if slot[1] >= 0:
                    changes.setdefault(slot, set()).add(round(new[slot] - old[slot], 9))
    return {slot for slot, seen in changes.items() if len(seen) == 1}


def pays_in_a_cycle(trace: Trace, beside: Sequence[Trace]) -> bool:
    """Whether `trace` ends going round the same observations with a gain each time. `beside` has other policies'."""
    clocks = _clocks(beside)
    states = [{slot: value for slot, value in slots.items() if slot not in clocks} for slots in _slots(trace)]
    rewards = trace.rewards
    if trace.done and len(states) > 1:  # the last observation may only say that it is over
        states[-1] = states[-3 if len(states) > 2 and states[-2] != states[-3] else -2]
    for period in (1, 2):
        window = max(_LEAST_STEPS, 3 * period)
        for end in (len(states), len(states) - 1):
            own, paid = states[:end][-window:], rewards[:end][-window:]
            gains = [sum(paid[start : start + period]) for start in range(window - period + 1)]
            if len(own) == window and own[period:] == own[:-period] and min(gains) > 1e-9:
                return True
    return False


def keeps_growing(trace: Trace) -> bool:
    """Whether an episode that has not ended still gains in its last third as it did before."""
    late = sum(trace.rewards[-(len(trace.rewards) // 3) :])
    return not trace.done and not trace.error and trace.total > 1e-9 and late >= trace.total / 6
