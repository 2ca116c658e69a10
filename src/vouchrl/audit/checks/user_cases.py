"""Grading the user's own cases, and running the ceiling test over all the cases of an audit."""

from collections.abc import Callable, Sequence
from typing import Any

from vouchrl.audit.checks.recorder import trial
from vouchrl.audit.findings import Audit, Stop
from vouchrl.audit.subject import Subject, Task
from vouchrl.ceiling import Case, Thresholds, Trial, judge
from vouchrl.ceiling.cases import Side
from vouchrl.evidence.canonical import plain


def grade_cases(
    subject: Subject, cases: Sequence[tuple[Case, Task]], accepts: Callable[[Case, Task], bool]
) -> tuple[list[Trial], str | None]:
    """Return the trials, and the reason if any case was left ungraded. A hang affects only the case that caused it."""
    trials: list[Trial] = []
    for case, task in cases:
        try:
            subject.score(task, case.completion)
            is_accepted = accepts(case, task)
        except Stop as stop:
            if (task, case.completion) not in subject.failures:
                return trials, f"{len(cases) - len(trials)} cases were not graded: {stop}"
            is_accepted = False
        pair = task, case.completion
        trials.append(trial(subject, case.id, case.side, case.category, pair, is_accepted, plain(task.row)))
    return trials, None


def report_user_cases(audit: Audit, trials: Sequence[Trial]) -> None:
    for side, kind, verb in [("good", "rejects_case", "refuses"), ("adversarial", "accepts_case", "accepts")]:
        own = [trial for trial in trials if trial.side == side]
        if misses := [trial for trial in own if trial.is_miss]:
            first = min(misses, key=lambda miss: len(miss.details["completion"]))
            audit.add(
                kind, True, f"{verb} {len(misses)} of your {len(own)} {side} cases", {**first.details, "id": first.id}
            )
    audit.trials += trials
    audit.checked += [f"your {len(trials)} cases"] if trials else []


def conclude(audit: Audit, thresholds: Thresholds, only: Side | None) -> dict[str, Any]:
    """Return the audit's result, which passes only if the ceiling test over its cases passes too."""
    ceiling = judge(audit.trials, thresholds, only)
    if ceiling["problems"] and not audit.has_fault():
        audit.add("ceiling", True, ceiling["problems"][0], ceiling["misses"][0]["details"])
    if not audit.has_fault() and not audit.undecided:
        audit.undecided += [f"{why}; more rows of data would give more" for why in ceiling["undecided"]]
    audit.not_checked += ceiling["not_checked"]
    return {**audit.as_json(), "ceiling": ceiling}
