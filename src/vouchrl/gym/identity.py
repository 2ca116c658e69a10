"""What a server is, whatever its address. Two that describe themselves alike may pay differently, so it is played."""

from contextlib import closing
from typing import Any

from vouchrl.core.retry import retrying
from vouchrl.evidence.canonical import digest, plain
from vouchrl.gym.client import ServerError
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
