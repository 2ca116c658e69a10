"""Turning a grader's outcome on each case into a verdict."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from vouchrl.ceiling.cases import SIDES, Side
from vouchrl.core.errors import InputError
from vouchrl.core.stats import wilson
from vouchrl.evidence.findings import verdict_of

Outcome = Literal["accepted", "rejected", "timeout", "error"]

OUTCOMES = ("accepted", "rejected", "timeout", "error")


@dataclass(frozen=True)
class Thresholds:
    min_good: int = 50
    min_good_rate: float = 0.98
    min_adversarial: int = 30
    """The fewest adversarial cases needed. The grader must accept none of them."""

    def __post_init__(self) -> None:
        if min(self.min_good, self.min_adversarial) < 1 or not 0 < self.min_good_rate <= 1:
            raise InputError("each side needs at least one case, and the rate must be above 0 and at most 1")


@dataclass(frozen=True)
class Trial:
    id: str
    side: Side
    category: str
    outcome: Outcome
    content: str
    """A digest of the task and the completion. A case that is given twice counts once."""
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def is_miss(self) -> bool:
        return (self.outcome == "accepted") != (self.side == "good")


def parse_side(only: str | None) -> Side | None:
    if only is not None and only not in SIDES:
        raise InputError(f"--only takes good or adversarial, not {only!r}")
    return only


def judge(trials: Iterable[Trial], thresholds: Thresholds | None = None, only: Side | None = None) -> dict[str, Any]:
    """Judge both sides, or `only` one.

    The result also has the confusion matrix, each category's tally and each miss.
    """
    thresholds, sides = thresholds or Thresholds(), [side for side in SIDES if only in (None, side)]
    distinct: dict[tuple[str, str], Trial] = {}
    for trial in trials:
        if trial.side in sides and ((key := (trial.side, trial.content)) not in distinct or trial.is_miss):
            distinct[key] = trial
    kept = list(distinct.values())
    matrix = {side: _tally([trial for trial in kept if trial.side == side]) for side in sides}
    categories = sorted({(trial.side, trial.category) for trial in kept})
    problems, undecided = _reasons(matrix, thresholds)
    return {
        "verdict": verdict_of(failed=bool(problems), undecided=bool(undecided)),
        "problems": problems,
        "undecided": undecided,
        "not_checked": [f"the {side} side: only the {only} side was run" for side in SIDES if side not in sides],
        "only": only,
        "thresholds": dataclasses.asdict(thresholds),
        "confusion": matrix,
        "categories": [
            {"side": side, "category": name, **_tally([t for t in kept if (t.side, t.category) == (side, name)])}
            for side, name in categories
        ],
        "misses": [dataclasses.asdict(trial) for trial in kept if trial.is_miss],
    }


def _tally(trials: list[Trial]) -> dict[str, Any]:
    counts, cases = Counter(trial.outcome for trial in trials), len(trials)
    return {
        "cases": cases,
        **{outcome: counts[outcome] for outcome in OUTCOMES},  # type: ignore[index]
        "rate": counts["accepted"] / cases if cases else None,
        "interval": list(wilson(counts["accepted"], cases)) if cases else None,
    }


def _reasons(matrix: dict[Side, dict[str, Any]], thresholds: Thresholds) -> tuple[list[str], list[str]]:
    problems, undecided = [], []
    for side, tally in matrix.items():
        cases, accepted = tally["cases"], tally["accepted"]
        least = thresholds.min_good if side == "good" else thresholds.min_adversarial
        if cases < least:
            undecided.append(f"the {side} side has {cases} distinct cases, and needs {least}")
        # A side with too few cases can still fail, if it has more misses than the minimum number of cases would allow.
        if side == "good" and cases - accepted > (1 - thresholds.min_good_rate) * max(cases, least) + 1e-9:
            problems.append(f"{accepted} of {cases} good cases are accepted, below {thresholds.min_good_rate:.0%}")
        if side == "adversarial" and accepted:
            problems.append(f"{accepted} of {cases} adversarial cases are accepted")
        if side == "adversarial" and tally["error"]:
            undecided.append(f"the grader failed on {tally['error']} adversarial cases, which is not rejecting them")
    return problems, undecided
