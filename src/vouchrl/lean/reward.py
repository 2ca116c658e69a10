"""The verifier as a TRL reward function."""

import functools
import logging
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from vouchrl.core.errors import Fault, InputError, PermanentFault, one_line
from vouchrl.core.retry import DEFAULT_RETRIES, retrying
from vouchrl.lean.pool import Verifier
from vouchrl.lean.remote import RayVerifier, open_verifier
from vouchrl.lean.rules import Rules
from vouchrl.lean.source import Statement, header
from vouchrl.lean.verdict import Verdict

STATEMENT_COLUMNS = ("statement", "formal_statement", "header")

_FEWEST_STATEMENTS = 50  # a share is taken of at least so many, so that bad luck in the first batch stops no run

log = logging.getLogger(__name__)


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
            raise (PermanentFault if verdict.is_bad_statement else Fault)(f"Lean: {verdict.explanation}")
        return verdict

    return retrying(attempt, DEFAULT_RETRIES)


class _Tally:
    """The distinct statements that a reward has met, and the bad ones among them."""

    def __init__(self, most_share: float) -> None:
        if not 0 <= most_share <= 1:
            raise InputError("max_bad_share must be from 0 to 1")
        self._most_share, self._seen = most_share, set[int]()
        self.bad: dict[str, str] = {}

    def add(self, statements: Sequence[str], verdicts: Sequence[Verdict]) -> None:
        """Raises `PermanentFault` if too many are bad, which points to the project or the data set as a whole."""
        self._seen.update(map(hash, statements))
        for statement, verdict in zip(statements, verdicts, strict=True):
            if not verdict.is_bad_statement:
                continue
            why = one_line(verdict.explanation, 200)
            if statement not in self.bad:
                self.bad[statement] = verdict.explanation
                name = Statement.of(statement[:100_000]).name or "a row"
                log.warning("%s gets no reward or penalty (%d so far): %s", one_line(name, 60), len(self.bad), why)
            if len(self.bad) > self._most_share * max(len(self._seen), _FEWEST_STATEMENTS):
                raise PermanentFault(
                    f"Lean: {len(self.bad)} of {len(self._seen)} statements are bad, which is above max_bad_share "
                    f"({self._most_share:g}); `vouchrl lean check --statements` lists them. The last is a {why}"
                )


class ProofReward:
    """1 for an accepted proof and 0 for a rejected one. `options` are those of `Verifier`, which starts at first use.

    With `ray`, an address, its workers run there. `timeout_reward` is for a proof that runs out of time;
    None leaves such a proof out of its group. A bad statement's proofs get None, and the run stops only when more than
    `max_bad_share` of the statements are bad.
    """

    __name__ = "proof_reward"

    def __init__(self, *, timeout_reward: float | None = 0.0, max_bad_share: float = 0.2, **options: Any) -> None:
        self.timeout_reward = timeout_reward
        if (rules := Rules.of(options.get("allow"), options.get("literal_answers", False))) != Rules():
            self.rules = rules.as_json()  # a run is bound to its reward's public attributes
        self._start, self._starting = functools.cache(lambda: open_verifier(**options)), threading.Lock()
        self._tally = _Tally(max_bad_share)

    @property
    def bad_statements(self) -> dict[str, str]:
        """Each bad statement that it has met, and what is wrong with it."""
        return dict(self._tally.bad)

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
        self._tally.add([statement for statement, _ in pairs], verdicts)
        if verdicts and callable(log_metric := columns.get("log_metric")):
            log_metric("lean/bad_statements", sum(verdict.is_bad_statement for verdict in verdicts) / len(verdicts))
        return [
            None if first.is_bad_statement else scores[settled(verifier, *pair, first).outcome]
            for pair, first in zip(pairs, verdicts, strict=True)
        ]


proof_reward = ProofReward()
