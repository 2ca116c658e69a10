"""From the verdicts on the files that a completion may stand for, to the verdict on the completion."""

import dataclasses
import functools
from collections.abc import Callable

from vouchrl.lean.extraction import interpretations
from vouchrl.lean.source import Statement, with_named_example
from vouchrl.lean.verdict import Verdict

LONGEST_TEXT = 2**20

Ask = Callable[[str | None], Verdict]
"""Gives the verdict on a whole file, or for None on the statement alone."""


def _bad_statement(why: str) -> Verdict:
    return Verdict("error", ["bad_statement"], "statement", why)


def verdict_on(statement: str, completion: str | None, ask: Callable[[Statement, str | None], Verdict]) -> Verdict:
    """The verdict on `completion`, or for None on the statement alone."""
    if len(statement) > LONGEST_TEXT:
        return _bad_statement(f"it is longer than {LONGEST_TEXT:,} characters")
    posed = Statement.of(statement := statement.replace("\r\n", "\n"))
    if posed.name is None or any(not name.isprintable() or len(name) > 1000 for name in posed.imports):
        return _bad_statement("it has no theorem or definition to prove, or an import is no name")

    def read_as(posed: Statement) -> Verdict:
        own = functools.partial(ask, posed)
        return _on_statement(posed, own) if completion is None else _on_completion(posed, completion, own)

    verdict = read_as(posed)
    other = _read_again(statement, verdict) if verdict.is_bad_statement else None
    return second if other and not (second := read_as(other)).is_bad_statement else verdict


def _read_again(statement: str, verdict: Verdict) -> Statement | None:
    """Only Lean can tell that the last proof is unfinished, or that an `example` asks for data and not a proof."""
    errors = " ".join(note["text"] for note in verdict.messages if note["severity"] == "error")
    if "is not a proposition" in errors:
        return Statement.of(with_named_example(statement, as_definition=True))
    return Statement.of(statement, is_begun=True) if "unsolved goals" in errors else None


def _on_statement(posed: Statement, ask: Ask) -> Verdict:
    verdict = dataclasses.replace(ask(None), code=posed.text)
    if verdict.outcome == "accepted" and posed.begun and ask(posed.begun).outcome == "accepted":
        return _bad_statement("its proof is already whole")
    return verdict


def _on_completion(posed: Statement, completion: str, ask: Ask) -> Verdict:
    if len(completion) > LONGEST_TEXT:
        return _without_code(ask, "too_long", f"it is longer than {LONGEST_TEXT:,} characters")
    verdicts = list[Verdict]()
    for reading in interpretations(posed, completion):
        if reading.after is None or all(verdict.stage == reading.after for verdict in verdicts):
            verdicts.append(ask(reading.code))
            if verdicts[-1].outcome != "rejected":
                return verdicts[-1]
    return max(verdicts, key=_how_far) if verdicts else _without_code(ask, "no_code")


def _without_code(ask: Ask, reason: str, detail: str = "") -> Verdict:
    """The statement is checked all the same, so that a bad one is bad for every completion."""
    verdict = ask(None)
    return verdict if verdict.is_bad_statement else Verdict("rejected", [reason], "extraction", detail)


def _how_far(verdict: Verdict) -> tuple[bool, int, bool]:
    """Of several readings that fail, the one whose first error is nearest the end is likeliest to be the one meant."""
    errors = [message["line"] for message in verdict.messages if message["severity"] == "error"]
    return not errors, errors[0] - verdict.code.rstrip().count("\n") if errors else 0, verdict.stage != "parse"
