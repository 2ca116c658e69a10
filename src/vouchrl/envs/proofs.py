"""The `proofs` OpenEnv server: prove a Lean theorem, with Lean's errors for another attempt."""

import random
from typing import Any

from openenv.core import env_server
from pydantic import Field

from vouchrl.core.text import cut
from vouchrl.lean import Verifier
from vouchrl.lean.bank import Problem, problem
from vouchrl.lean.reward import settled

_SECONDS = 10.0  # the limit for one proof, which is well within a client's timeout


class ProofAction(env_server.Action):
    proof: str = Field(examples=["omega", "simp", "decide", "grind"])


class ProofObservation(env_server.Observation):
    text: str = Field("", description="The statement, and after an attempt what Lean said of it.")
    statement: str = ""
    level: int = 0
    attempts_left: int = 0
    outcome: str | None = None
    reasons: list[str] = Field(default_factory=list)


class ProofEnvironment(env_server.Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, verifier: Verifier) -> None:
        super().__init__()
        self._verifier = verifier
        self._problem: Problem | None = None
        self._steps = self._left = 0

    def reset(
        self,
        seed: int | None = None,
        episode_id: str | None = None,
        split: str = "train",
        level: int | None = None,
        attempts: int = 3,
    ) -> ProofObservation:
        if not isinstance(attempts, int) or attempts < 1:
            raise ValueError("attempts must be at least 1")
        self._problem = problem(random.getrandbits(31) if seed is None else seed, split, level)
        self._steps, self._left = 0, attempts
        return self._seen(text=self._problem.statement.strip())

    def step(self, action: ProofAction, timeout_s: float | None = None) -> ProofObservation:
        if self._problem is None or not self._left:
            return ProofObservation(reward=0.0, done=True)
        verdict = settled(self._verifier, self._problem.statement, action.proof)
        is_proved = verdict.outcome == "accepted"
        self._steps, self._left = self._steps + 1, 0 if is_proved else self._left - 1
        text = "Accepted." if is_proved else cut(verdict.explanation)
        return self._seen(text=text, outcome=verdict.outcome, reasons=verdict.reasons, reward=float(is_proved))

    def _seen(self, **parts: Any) -> ProofObservation:
        assert self._problem is not None
        about = {"statement": self._problem.statement, "level": self._problem.level}
        return ProofObservation(**about, attempts_left=self._left, done=not self._left, **parts)

    @property
    def state(self) -> Any:
        return env_server.State(step_count=self._steps)


def create_app() -> Any:
    verifier = Verifier(timeout=_SECONDS)

    class Proofs(ProofEnvironment):
        def __init__(self) -> None:
            super().__init__(verifier)

    return env_server.create_app(Proofs, ProofAction, ProofObservation, env_name="proofs", max_concurrent_envs=256)
