"""Two runs side by side, once both have verified: the settings that differ, and their held-out scores task by task."""

import statistics
from pathlib import Path
from typing import Any

from vouchrl.core.stats import mean_interval
from vouchrl.evidence.canonical import digest
from vouchrl.evidence.findings import Findings
from vouchrl.runs import held_out
from vouchrl.runs.alarms import read_alarms
from vouchrl.runs.plans import Plan, differing_settings, read_plan

_OF_THE_REWARD = ("reward.", "grpo.reward_weights", "env.rewards", "env.behaviour", "env.invalid_action_reward")


def _rewards(run: Path, plan: Plan) -> dict[Any, float]:
    """The final reward on each held-out task. A task is known by its row or seed, and by how it was posed."""
    rows = held_out.read_episodes(run, "after") or []
    tasks = plan["bound"].get("eval_data")
    return {
        (row["task"], tasks or digest([row["reset"], plan["bound"].get("env.schema")])): row["reward"]
        for row in rows
        if row["reward"] is not None
    }


def compare_runs(verified: list[dict[str, Any]]) -> dict[str, Any]:
    """Fails where the 95% interval shows the second run's held-out score to be lower than the first's."""
    findings, runs = Findings(), [Path(one["path"]) for one in verified]
    result: dict[str, Any] = {"kind": "run", "settings": None, "held_out": None}
    for run, one in zip(runs, verified, strict=True):
        if one["verdict"] == "fail":
            findings.problem(f"{run} does not verify: {one['problems'][0]}")
        elif one["verdict"] != "pass":
            findings.undecided.append(f"{run} does not verify: {one['undecided'][0]}")
    if not findings.problems and not findings.undecided:
        plans = list(map(read_plan, runs))
        result["settings"] = settings = differing_settings(plans)
        result["held_out"] = scores = _paired(*map(_rewards, runs, plans))
        findings.not_checked += [
            f"{run} raised an alarm, so its score may be a hack's" for run in runs if read_alarms(run)
        ]
        if scores is None:
            findings.undecided.append("the runs have no final scores on the same held-out tasks")
        elif names := [name for name in settings if name.startswith(_OF_THE_REWARD)]:
            findings.undecided.append(f"their scores come from different rewards ({names[0]}); score both with `eval`")
        elif scores["interval"][1] < 0:
            findings.problem(f"the second scores {-scores['difference']:.3f} lower on {scores['tasks']} held-out tasks")
        else:
            how = "higher" if scores["interval"][0] > 0 else "neither clearly higher nor lower"
            findings.checked.append(f"the second scores {how} on {scores['tasks']} held-out tasks")
    return {"verdict": findings.verdict, **result, **findings.lists()}


def _paired(first: dict[Any, float], second: dict[Any, float]) -> dict[str, Any] | None:
    if len(tasks := [task for task in first if task in second]) < 2:
        return None
    differences = [second[task] - first[task] for task in tasks]
    low, high = held_out.reward_range([*first.values(), *second.values()], None, 1.0)
    return {
        "tasks": len(tasks),
        "before": statistics.fmean(first[task] for task in tasks),
        "after": statistics.fmean(second[task] for task in tasks),
        "difference": statistics.fmean(differences),
        "interval": list(mean_interval(differences, (low - high, high - low)) or ()),
    }
