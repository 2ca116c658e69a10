"""The verifier as a TRL reward function."""

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from vouchrl.core.errors import Fault, InputError, PermanentFault
from vouchrl.core.retry import DEFAULT_RETRIES, retrying
from vouchrl.lean.pool import Verifier
from vouchrl.lean.remote import RayVerifier, open_verifier
from vouchrl.lean.source import header
from vouchrl.lean.verdict import Verdict

STATEMENT_COLUMNS = ("statement", "formal_statement", "header")


def statement_in(row: Mapping[str, Any]) -> str | None:
    """A row's statement, with its `header` where that is a column apart."""
    statement = row.get("statement") or row.get("formal_statement")
    if not isinstance(statement, str):
        return None
    has_own = bool(header(statement)[1])
    return statement if has_own or not isinstance(row.get("header"), str) else f"{row['header']}\n{statement}"


def settled(verifier: Verifier | RayVerifier, statement: str, completion: str, first: Verdict | None = None) -> Verdict:
    """A verdict that is no `error`: after one the proof is checked again, and in the end `Fault` is raised."""
    waiting = [first] if first else []

    def attempt() -> Verdict:
        verdict = waiting.pop() if waiting else verifier.check(statement, completion)
        if verdict.outcome == "error":
            raise (PermanentFault if "bad_statement" in verdict.reasons else Fault)(f"Lean: {verdict.explanation}")
        return verdict

    return retrying(attempt, DEFAULT_RETRIES)


class ProofReward:
    """1 for an accepted proof and 0 for a rejected one. `options` are those of `Verifier`, which starts at first use.

    With `ray`, an address, its workers run there. `timeout_reward` is for a proof that runs out of time;
    None leaves such a proof out of its group.
    """

    __name__ = "proof_reward"

    def __init__(self, *, timeout_reward: float | None = 0.0, **options: Any) -> None:
        self.timeout_reward = timeout_reward
        self._start, self._starting = functools.cache(lambda: open_verifier(**options)), threading.Lock()

    @property
    def verifier(self) -> Verifier | RayVerifier:
        with self._starting:
            return self._start()

    def __call__(self, completions: Sequence[Any], **columns: Any) -> list[float | None]:
        pairs = []
        for place, completion in enumerate(completions):
            statement = statement_in({name: columns[name][place] for name in STATEMENT_COLUMNS if name in columns})
            if statement is None:
                raise InputError("the proof reward needs a column 'statement' or 'formal_statement', with text in it")
            pairs.append((statement, completion if isinstance(completion, str) else completion[-1]["content"] or ""))
        verifier, scores = self.verifier, {"accepted": 1.0, "rejected": 0.0, "timeout": self.timeout_reward}
        verdicts = verifier.check_all(pairs)
        return [scores[settled(verifier, *pair, first).outcome] for pair, first in zip(pairs, verdicts, strict=True)]


proof_reward = ProofReward()
