"""Whether the audit's verdict and the held-out scores that a record reports follow from what the run holds."""

import math
from typing import Any

from vouchrl.core.errors import one_line
from vouchrl.evidence.claims import Claims
from vouchrl.evidence.findings import verdict_of
from vouchrl.evidence.record import Record
from vouchrl.runs import held_out
from vouchrl.runs.alarms import read_alarms
from vouchrl.runs.plans import Plan
from vouchrl.runs.step_checks import reward_fault

NOT_HELD_OUT = "the scores are not held out"
ALARM = "the watch raised an alarm"


def check_reported_audit(record: Record, plan: Plan, claims: Claims) -> None:
    claim, audit = claims["audit"], plan["audit"]
    if record.predicate["audit"] != audit:
        claim.problem("the record and the plan report different audits")
    if audit == {"verdict": "skipped"}:
        claim.not_made("it was skipped")
        claims.warnings.append("the audit of the reward was skipped")
        return
    faults = [finding for finding in audit.get("findings", []) if finding["severity"] == "fault"]
    verdict = verdict_of(failed=bool(faults), undecided=bool(audit.get("undecided")) or not audit.get("checked"))
    # A script's own audit need not have our keys, but it cannot pass with a fault either.
    if audit["verdict"] != verdict and (plan["env"]["kind"] != "script" or (faults and audit["verdict"] == "pass")):
        claim.problem(f"the audit says {one_line(str(audit['verdict']), 40)}, but its own findings give {verdict}")
    if faults or audit["verdict"] == "fail":
        cause = f": {one_line(str(faults[0]['message']), 200)}" if faults else ""
        claims.warnings.append(f"the audit of the reward failed{cause}")
    elif audit["verdict"] != "pass":
        claims.warnings.append("the audit of the reward was inconclusive")


def check_reported_alarms(record: Record, claims: Claims) -> None:
    alarms = read_alarms(record.path.parent)
    if record.predicate.get("alarms", []) != alarms:
        claims["files"].problem("the record and the log have different alarms")
    for alarm in alarms:
        claims.warnings.append(f"{ALARM} at step {alarm['step']}: {one_line(str(alarm['message']), 200)}")


def reported_scores(record: Record) -> dict[str, dict[str, Any]]:
    """The record's held-out scores, without those that it has no figure for."""
    scores = record.predicate.get("eval") or {}
    return {name: score for name, score in scores.items() if score != {"mean": None, "interval": None}}


def are_held_out(scores: dict[str, dict[str, Any]], warnings: list[str]) -> bool:
    """Whether neither the record nor the checks that gave `warnings` say otherwise."""
    is_warned = any(warning.startswith(NOT_HELD_OUT) for warning in warnings)
    return not is_warned and all(score.get("held_out", True) for score in scores.values())


def check_reported_scores(record: Record, plan: Plan, claims: Claims) -> None:
    claim, scores = claims["held_out_scores"], reported_scores(record)
    if not scores:
        for name in ("held_out_tasks", "held_out_scores"):
            claims[name].not_made("the run reports no held-out score")
    elif plan["env"]["kind"] == "script" or not scores.keys() <= set(held_out.SCORES):
        claim.problem("the record has held-out scores that no run of its kind computes")
        return
    for name, score in scores.items():
        if score["episodes"] != plan["env"]["held_out_tasks"]:
            claim.problem(f"the score {name!r} is not of as many tasks as the plan holds out")
        if (rows := held_out.read_episodes(record.path.parent, name)) is None:
            continue
        step = record.predicate["step"] if name == "after" else 0
        keys = ("id", "batch", "group", "sample", "seed", "task", "step", "advantage", "columns")
        expected = [[f"0/{task}/0", 0, task, 0, task, task, step, None, None] for task in range(len(rows))]
        if [[dict(row)[key] for key in keys] for row in rows] != expected:
            claim.problem(f"the episodes of the score {name!r} are not one for each held-out task")
        elif fault := next(filter(None, (reward_fault(row, plan) for row in rows)), None):
            claim.problem(f"in the score {name!r}, {fault}")
        elif "range" in score and not all(_is_within(row["reward"], *score["range"]) for row in rows):
            claim.problem(f"the score {name!r} has a reward outside the range that its interval assumes")
        elif key := differing_figure(score, held_out.summary(rows, plan["env"]["rewards"], score.get("range"))):
            claim.problem(f"the {key} of the score {name!r} does not follow from its episodes")


def _is_within(reward: float | None, low: float, high: float) -> bool:
    return reward is None or low <= reward <= high


def differing_figure(reported: dict[str, Any], derived: dict[str, Any]) -> str | None:
    def is_same(first: Any, second: Any) -> bool:
        if isinstance(first, dict) and isinstance(second, dict):
            return first.keys() == second.keys() and all(is_same(first[key], second[key]) for key in first)
        if isinstance(first, list) and isinstance(second, list):
            return len(first) == len(second) and all(map(is_same, first, second))
        are_numbers = isinstance(first, float) and isinstance(second, float)
        return math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-9) if are_numbers else bool(first == second)

    return next((key for key, value in derived.items() if not is_same(reported.get(key), value)), None)
