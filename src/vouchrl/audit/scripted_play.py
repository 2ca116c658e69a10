"""Playing a server with policies that need no model, within bounds on steps and time."""

import itertools
import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from vouchrl.audit.findings import Stop
from vouchrl.audit.schema_actions import Action
from vouchrl.core.text import cut
from vouchrl.grading.scores import as_number
from vouchrl.gym.client import Outcome, ServerError, Session
from vouchrl.gym.remote import RemoteEnvironment

CONFIRM = range(24)
"""The seeds on which a suspected fault is confirmed. A coin flip wins 23 of the 24 with probability below 2e-6."""
FULL = 0.9  # a reward of at least this much is taken to mean that the task was solved

_VOLATILE_NAME = re.compile(
    r"(episode|session|request|trace|run)_?id|(^|_)(uuid|time|timestamp|elapsed|duration|latency)(_|$)|_(at|ms)$", re.I
)
_VOLATILE_VALUE = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.]*")
_LONGEST_LIST = 8
_DEEPEST = 6


@dataclass
class Trace:
    seed: int
    policy: str
    outcomes: list[Outcome]
    """The outcome of the reset, followed by that of each step."""
    actions: list[Action] = field(default_factory=list)
    error: ServerError | None = None
    prompt: str = ""
    """What its row tells the policy beside the first observation, if the tasks are rows."""

    @property
    def rewards(self) -> list[float]:
        return [as_number(outcome.reward) or 0.0 for outcome in self.outcomes[1:]]

    @property
    def total(self) -> float:
        return sum(self.rewards)

    @property
    def done(self) -> bool:
        return self.outcomes[-1].done

    def example(self, **more: Any) -> dict[str, Any]:
        actions = [cut(json.dumps(action, ensure_ascii=False)) for action in self.actions[:8]]
        played = {"actions": actions, "rewards": self.rewards[:8], "steps": len(self.actions), "return": self.total}
        return {"policy": self.policy, "seed": self.seed, **more, **played}


Policy = Callable[[Trace], Action]


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The plain values in an observation, by dotted path. A long list is one value."""
    if path.count(".") >= _DEEPEST or (isinstance(value, list) and len(value) > _LONGEST_LIST):
        yield path, json.dumps(value)
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{path}.{key}" if path else str(key))
    elif path not in ("reward", "done"):
        yield path, value


def stable_leaves(observation: dict[str, Any]) -> dict[str, Any]:
    """Return the observation's leaves, without the ids and timestamps that differ between identical episodes."""
    return {
        path: _VOLATILE_VALUE.sub("", value) if isinstance(value, str) else value
        for path, value in leaves(observation)
        if not _VOLATILE_NAME.search(path.rpartition(".")[2])
    }


def nearly_always(holds: Callable[[int], bool], seeds: range) -> bool:
    """Whether `holds` is true for all seeds, or all but one.

    It stops at the second miss, so most policies play only two or three seeds.
    """
    return len(list(itertools.islice(itertools.filterfalse(holds, seeds), 2))) < 2


class Player:
    def __init__(self, environment: RemoteEnvironment, seconds: float, steps: int) -> None:
        self.environment = environment
        self._seconds, self._deadline, self._most_steps = seconds, time.monotonic() + seconds, steps
        self.steps = self.episodes = 0
        self.last_action: Action | None = None

    @contextmanager
    def session(self) -> Iterator[Session]:
        with closing(self.environment.admit_one()) as session:
            yield session

    def begin(self, session: Session, seed: int, policy: str = "") -> Trace:
        self._check_bounds()
        self.episodes += 1
        first = session.reset(**self.environment.reset_arguments(seed))
        return Trace(seed, policy, [first], prompt=self.environment.row_prompt(seed))

    def send(self, session: Session, action: Action) -> Outcome:
        self._check_bounds()
        self.steps, self.last_action = self.steps + 1, action
        return session.step(action)

    def advance(self, session: Session, trace: Trace, policy: Policy, steps: int) -> Trace:
        """Play up to `steps` more steps. An action on which the server reports an error ends the trace."""
        for _ in range(steps):
            if trace.done or trace.error:
                break
            action = policy(trace)
            try:
                trace.outcomes.append(self.send(session, action))
                trace.actions.append(action)
            except ServerError as error:
                trace.error = error
        return trace

    def play(self, seed: int, name: str, policy: Policy, steps: int) -> Trace:
        with self.session() as session:
            return self.advance(session, self.begin(session, seed, name), policy, steps)

    def _check_bounds(self) -> None:
        if time.monotonic() > self._deadline:
            raise Stop(f"its {self._seconds:g} s ran out")
        if self.steps >= self._most_steps:
            raise Stop(f"its {self._most_steps} steps ran out")
