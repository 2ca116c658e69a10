"""Identifying a server apart from its address.

Two servers with the same schema may give different rewards, so the identity includes a few seeded episodes.
"""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import closing
from typing import Any

from vouchrl.core.errors import Fault, InputError, PermanentFault
from vouchrl.core.retry import retrying
from vouchrl.evidence.canonical import digest, plain
from vouchrl.gym.client import Endpoint, ServerError
from vouchrl.gym.remote import RemoteEnvironment

_SEEDS = range(6)
_STEPS = 3


def identity(environment: RemoteEnvironment) -> dict[str, Any]:
    """Its schema, its runtime and its behaviour. `repeatable` is whether a seed and actions fix an episode."""
    endpoint, retries = environment.endpoint, environment.rules.retries
    metadata = retrying(lambda: endpoint.optional("/metadata"), retries)
    api = retrying(lambda: endpoint.optional("/openapi.json"), retries)
    first = [_trace(environment, seed) for seed in _SEEDS]
    repeatable = all(_trace(environment, seed) == trace for seed, trace in zip(_SEEDS, first, strict=True))
    return {
        "schema": digest(plain(environment.schema)),
        # The SDK does not tell its version, but the API that it generates changes with it.
        "runtime": {
            **{name: metadata.get(name) for name in ("name", "version")},
            "api": digest(plain([api.get("paths"), api.get("components")])),
        },
        "repeatable": repeatable,
        "behaviour": digest(first) if repeatable else None,
    }


def require_alike(environment: RemoteEnvironment, once: Callable[[Callable[[], Any]], Any]) -> None:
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
        expected = identity(RemoteEnvironment(environment.endpoint, environment.rules))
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


def expect_after_restart(environment: RemoteEnvironment, expected: dict[str, Any]) -> None:
    """From now on, go back to a server that has been away only if it has the `expected` identity."""

    def check(endpoint: Endpoint) -> None:
        if differing := _difference(environment, expected, endpoint):
            raise PermanentFault(f"{endpoint} came back as another environment: its {differing} is different")

    environment.replicas.require_alike = check


def _difference(environment: RemoteEnvironment, expected: dict[str, Any], endpoint: Endpoint) -> str | None:
    found = identity(
        RemoteEnvironment(endpoint, dataclasses.replace(environment.rules, retries=0, reconnect_timeout=0))
    )
    return next((name for name, value in expected.items() if found[name] != value), None)


def _trace(environment: RemoteEnvironment, seed: int) -> list[Any]:
    """What the policy would see and earn with a few fixed actions."""
    examples = environment.actions.examples()

    def attempt() -> list[Any]:
        with closing(environment.admit_one()) as session:
            outcome = session.reset(**environment.rules.reset_for(), seed=seed)
            trace: list[Any] = [environment.shown(outcome)]
            for turn in range(_STEPS if examples else 0):
                if outcome.done:
                    break
                try:
                    outcome = session.step(examples[(seed // 2 + turn) % len(examples)])
                except ServerError as error:
                    return [*trace, {"error": error.code}]
                trace.append(plain([environment.shown(outcome), outcome.reward, outcome.done]))
            return trace

    trace = retrying(attempt, environment.rules.retries)
    # These actions are guesses, so an error is behaviour too, unless it was a passing one.
    return retrying(attempt, environment.rules.retries) if isinstance(trace[-1], dict) else trace
