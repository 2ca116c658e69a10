"""Identifying a server apart from its address.

Two servers with the same schema may give different rewards, so the identity includes a few seeded episodes.
"""

import functools
from collections.abc import Callable
from typing import Any

from vouchrl.core.errors import Fault, InputError, PermanentFault
from vouchrl.evidence.canonical import digest, plain
from vouchrl.gym.client import Endpoint
from vouchrl.gym.games import ServerEnvironment

_SEEDS = range(6)


def identity(environment: ServerEnvironment) -> dict[str, Any]:
    """Its schema, runtime, tools and behaviour. `repeatable` is whether a seed and actions fix an episode."""
    description, first = environment.description(), [environment.trace(seed) for seed in _SEEDS]
    repeatable = all(environment.trace(seed) == trace for seed, trace in zip(_SEEDS, first, strict=True))
    return {
        "schema": digest(plain(environment.schema)),
        **description,
        "repeatable": repeatable,
        "behaviour": digest(first) if repeatable else None,
    }


def require_alike(environment: ServerEnvironment, once: Callable[[Callable[[], Any]], Any]) -> None:
    """Refuse replicas that differ, now and when a lost one comes back. One that is down now counts as lost.

    `once` runs a function on one rank and returns its result on every rank.
    """
    replicas = environment.replicas
    if len(replicas.endpoints) == 1:
        return

    def check(expected: dict[str, Any], endpoint: Endpoint) -> None:
        if differing := _difference(environment, expected, endpoint):
            raise InputError(f"{endpoint} is no replica of {environment.endpoint}: its {differing} is different")

    def survey() -> tuple[dict[str, Any], list[str]]:
        expected = identity(environment.at(environment.endpoint))
        for endpoint in replicas.live()[1:]:
            try:
                check(expected, endpoint)
            except Fault as fault:
                replicas.lose(endpoint, fault)
        return expected, list(map(str, replicas.live()))

    expected, checked = once(survey)
    replicas.require_alike = functools.partial(check, expected)
    for endpoint in replicas.live():
        if str(endpoint) not in checked:
            replicas.lose(endpoint, Fault(f"{endpoint} could not be checked"))


def expect_after_restart(environment: ServerEnvironment, expected: dict[str, Any]) -> None:
    """From now on, go back to a server that has been away only if it has the `expected` identity."""

    def check(endpoint: Endpoint) -> None:
        if differing := _difference(environment, expected, endpoint):
            raise PermanentFault(f"{endpoint} came back as another environment: its {differing} is different")

    environment.replicas.require_alike = check


def _difference(environment: ServerEnvironment, expected: dict[str, Any], endpoint: Endpoint) -> str | None:
    found = identity(environment.at(endpoint, retries=0, reconnect_timeout=0))
    return next((name for name, value in expected.items() if found.get(name) != value), None)
