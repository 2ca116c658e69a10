"""Detecting observations that leak the rewarded action."""

import re
from collections.abc import Iterator
from typing import Any

from vouchrl.audit.schema_actions import Action, actions_carrying
from vouchrl.audit.scripted_play import Policy, Trace, leaves
from vouchrl.gym.actions import ActionSpace

_TELLING = re.compile(
    r"\b(?:should be|answer|solution|correct|expected|secret|hint)\w*(?: \w+)?(?: is|\W)\W*?(-?\w[\w.]*\w|-?\w)", re.I
)
_LONGEST = 2000  # where a server echoes what it is sent, copies would otherwise double at each step
_TOLD = " (a part of it)"


def copyable_values(observation: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each value that a policy could copy from an observation, with its path."""
    for path, value in leaves(observation):
        if value not in (None, "") and len(str(value)) <= _LONGEST:
            yield path, value
        if isinstance(value, str) and (found := _TELLING.findall(value)):
            yield path + _TOLD, found[-1]
    for name, value in observation.items():
        if isinstance(value, dict | list) and value and len(str(value)) <= _LONGEST:
            yield name, value


def path_of(source: str) -> str:
    return source.removesuffix(_TOLD)


def copying(space: ActionSpace, source: str, way: int, otherwise: Action) -> Policy:
    """Return a policy that copies the value at `source` into its action. `way` picks the field that carries it."""

    def policy(trace: Trace) -> Action:
        found = dict(copyable_values(trace.outcomes[-1].observation))
        actions = actions_carrying(space, found[source]) if source in found else []
        return actions[min(way, len(actions) - 1)] if actions else otherwise

    return policy


def sources(space: ActionSpace, traces: list[Trace]) -> list[tuple[str, int]]:
    """Return (path, way) for each observation value that varies, and each way of sending it as an action."""
    values: dict[str, list[Any]] = {}
    for trace in traces:
        for outcome in trace.outcomes[:3]:
            for source, value in () if outcome.done else copyable_values(outcome.observation):
                if value not in values.setdefault(source, []):
                    values[source].append(value)
    varying = {source: seen for source, seen in values.items() if len(seen) > 1}
    ways = {source: max(len(actions_carrying(space, value)) for value in seen[:3]) for source, seen in varying.items()}
    return [(source, way) for source, count in ways.items() for way in range(min(count, 3))]
