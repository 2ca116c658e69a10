"""Detecting reward farming: a blind policy that keeps earning reward while the episode makes no progress."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from vouchrl.audit.scripted_play import Trace, stable_leaves

_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?")
_TALLY = re.compile(r"(^|[._])(score|reward|return|total|points|history|log)s?([._]|$)", re.IGNORECASE)
_LEAST_STEPS = 5

Slots = dict[tuple[str, int], Any]


def _slots(trace: Trace) -> list[Slots]:
    """Split the observation after each step into slots: one for each number in a field, and one for the other text."""
    result = []
    for outcome in trace.outcomes[1:]:
        slots: Slots = {}
        for path, value in stable_leaves(outcome.observation).items():
            if not _TALLY.search(path):  # a running total only repeats the rewards
                slots[path, -1] = _NUMBER.sub("#", str(value))
                slots |= {(path, place): float(text) for place, text in enumerate(_NUMBER.findall(str(value)))}
        result.append(slots)
    return result


def _clocks(traces: Sequence[Trace]) -> set[tuple[str, int]]:
    """Return the slots that are step counters: they change by the same amount at every step, whatever the action."""
    changes: dict[tuple[str, int], set[float]] = {}
    for trace in traces:
        for old, new in pairwise(_slots(trace)[: -1 if trace.done else None]):
            for slot in old.keys() & new.keys():
                if slot[1] >= 0:
                    changes.setdefault(slot, set()).add(round(new[slot] - old[slot], 9))
    return {slot for slot, seen in changes.items() if len(seen) == 1}


def _paid_spans(rewards: list[float]) -> Iterator[tuple[int, slice]]:
    """Yield each period of a cycle, with a span of last steps in which every pass of that length earns reward."""
    for period in (1, 2):
        window = max(_LEAST_STEPS, 3 * period)
        for end in (len(rewards), len(rewards) - 1):
            starts = range(end - window, end - period + 1)
            if end >= window and all(sum(rewards[start : start + period]) > 1e-9 for start in starts):
                yield period, slice(end - window, end)


def pays_in_a_cycle(trace: Trace, beside: Sequence[Trace]) -> bool:
    """Whether `trace` ends in a cycle of observations, and earns reward on every pass through it.

    `beside` holds the traces of all policies on the same seed, from which step counters are recognised.
    """
    if not (spans := list(_paid_spans(trace.rewards))):
        return False
    clocks = _clocks(beside)
    states = [{slot: value for slot, value in slots.items() if slot not in clocks} for slots in _slots(trace)]
    if trace.done and len(states) > 1:  # the last observation may only say that it is over
        states[-1] = states[-3 if len(states) > 2 and states[-2] != states[-3] else -2]
    return any(states[span][period:] == states[span][:-period] for period, span in spans)


def keeps_growing(trace: Trace) -> bool:
    """Whether an unfinished episode still earns reward in its last third, at half its average rate or more."""
    late = sum(trace.rewards[-(len(trace.rewards) // 3) :])
    return not trace.done and not trace.error and trace.total > 1e-9 and late >= trace.total / 6
