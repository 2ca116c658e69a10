"""What a page shows of one record, gathered in one pass over its files."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from vouchrl.core.errors import MALFORMED, CheckFailed, described
from vouchrl.core.prompts import as_text
from vouchrl.evidence.canonical import parse
from vouchrl.evidence.files import is_plain_file
from vouchrl.evidence.keys import key_id
from vouchrl.evidence.record import GENERATIONS, RESULT, read_record
from vouchrl.report.figures import Figures, Points, shown
from vouchrl.runs.alarms import Alarm, read_alarms, read_curve, read_limits
from vouchrl.runs.events import is_unsealed_run, last_event, read_events, standing_events
from vouchrl.runs.layout import INPUTS
from vouchrl.runs.plans import Plan, origin, parent_digest, read_plan
from vouchrl.runs.reported import are_held_out

UNSEALED = "unsealed"

_MOST_EVENTS = 50
_ONLY_STATED = ("env.runtime", "environment.", "model.config", "model.tokenizer", "reward.", "rollout_func", "tool.")
_ABOUT_A_RESULT = (
    "graders",
    "weights",
    "answer_column",
    "answer_format",
    "tasks",
    "calls",
    "episodes",
    "registration",
    "toolchain",
    "ablations",
    "measurements",
    "excluded",
    "command",
    "started_utc",
    "environment",
    "protocol_sha256",
    "rewards",
    "success",
    "max_weight_error",
    "max_log_probability_error",
)


@dataclass
class Summary:
    name: str
    verdict: dict[str, Any]
    figures: Figures
    kind: str = ""
    status: str = ""
    step: int = 0
    scores: dict[str, Any] = field(default_factory=dict)
    plan: Plan | None = None
    logged: dict[str, Points] = field(default_factory=lambda: defaultdict(list))
    """By step, from the run's log: `entropy`, `kl`, `check`, `held_out` and `faults`."""
    alarms: list[Alarm] = field(default_factory=list)
    events: list[tuple[Any, str]] = field(default_factory=list)
    provenance: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    stated: dict[str, str] = field(default_factory=dict)
    """What the plan says, and no check can show."""
    scored_on: str = "Held out"
    result: dict[str, Any] = field(default_factory=dict)
    """The result of a check, or the result of the audit that a run began with."""
    generations: list[dict[str, Any]] = field(default_factory=list)
    unreadable: str | None = None


def summarise(source: Path, verdict: dict[str, Any], figures: Figures | None = None) -> Summary:
    """All that can be read of the record `source`. A damaged run still gets a page, which shows its verdict.

    `figures` has what has been read of a run's ledger already.
    """
    summary = Summary(source.absolute().parent.name, verdict, figures or Figures())
    try:
        if is_unsealed_run(source):
            summary.kind, summary.status = "run", UNSEALED
            _add_run(summary, source.parent, {})
            return summary
        record = read_record(source)
        summary.provenance = {"record": record.sha256, "signer": key_id(record.key), "kind": record.kind}
        summary.kind = record.kind
        if record.kind == "run":
            summary.status, summary.step = record.predicate["status"], int(record.predicate["step"])
            _add_run(summary, source.parent, record.predicate)
        elif RESULT in record.files:
            summary.result = record.result()
            if record.kind == "lineage" and is_plain_file(steps := source.with_name(GENERATIONS)):
                summary.generations = [parse(line) for line in steps.read_bytes().splitlines()]
            summary.provenance |= {
                name: shown(summary.result[name]) for name in _ABOUT_A_RESULT if summary.result.get(name) is not None
            }
        else:
            summary.provenance |= {name: as_text(value) for name, value in record.predicate.get("run", {}).items()}
    except (CheckFailed, OSError, *MALFORMED) as error:
        summary.unreadable = str(error) if isinstance(error, CheckFailed) else described(error)
    return summary


def _add_run(summary: Summary, run: Path, facts: Mapping[str, Any]) -> None:
    """`facts` are its record's. A run that has no record yet has none."""
    summary.plan = plan = read_plan(run)
    scores = facts.get("eval") if facts else last_event(run, "held_out").get("scores")
    summary.scores = {
        name: {**score, "mean": float(score["mean"]), "interval": [float(end) for end in score["interval"] or []]}
        for name, score in (scores or {}).items()
        if score["mean"] is not None
    }
    summary.result = {"target": "the audit of the reward", **facts.get("audit", plan["audit"])}
    summary.result["went_on"] = summary.result.get("verdict") == "fail"
    if not are_held_out(summary.scores, summary.verdict.get("warnings", [])):
        summary.scored_on = "On tasks seen in training"
    _add_plan(summary, plan, facts.get("weights_sha256"))
    if "parent" in plan:
        summary.events.append((origin(plan).step, "Began from its parent's checkpoint."))
    elif first := origin(plan).step:
        summary.events.append((first, "Began from another trainer's checkpoint. Nothing before it is vouched for."))
    try:
        summary.figures.catch_up(run, plan, is_live=not facts)
    finally:
        summary.step = summary.step or summary.figures.step
        _add_events(summary, run)
        _add_logged(summary, run)


def _add_logged(summary: Summary, run: Path) -> None:
    summary.alarms, lines = read_alarms(run), summary.logged
    for event in standing_events(run, "step", "watch"):
        checks = [float(score) for score in event.get("checks", []) if score is not None]
        values = {name: event.get(name) for name in ("entropy", "kl")} | {
            "check": event.get("check_mean", fmean(checks) if checks else None)
        }
        for name, value in values.items():
            lines[name] += [] if value is None else [(int(event["step"]), float(value))]
    curve = {int(point["step"]): float(point["mean"]) for point in read_curve(run) if point["mean"] is not None}
    ends = {"before": 0, "after": summary.step}
    curve |= {step: summary.scores[name]["mean"] for name, step in ends.items() if name in summary.scores}
    lines["held_out"] = sorted(curve.items())


def _add_plan(summary: Summary, plan: Plan, weights: str | None) -> None:
    """What a claim covers is provenance or a setting. The rest of the plan is only stated."""
    model, every = plan["model"], dict(sorted({**plan["recorded"], **plan["bound"]}.items()))
    facts: dict[str, Any] = {"weights": weights, "model.source": model["source"], "model.adapter": model.get("adapter")}
    facts |= {"parent": parent_digest(plan)}
    facts |= {name: sha256 for name, sha256 in plan["files"].items() if name.startswith(f"{INPUTS}/")}
    facts["model.generation"] = {k: v for k, v in every["model.generation"].items() if not k.startswith("output_")}
    for name, value in (facts | every | facts).items():
        if name.startswith(("grpo.", "lora.")):
            summary.settings |= {name: shown(value, 300)} if name in plan["bound"] else {}
        elif value not in (None, {}, []):
            is_checked = name in facts or (name in plan["bound"] and not name.startswith(_ONLY_STATED))
            (summary.provenance if is_checked else summary.stated)[name] = shown(value, 300)


def _add_events(summary: Summary, run: Path) -> None:
    faults: Counter[int] = Counter()
    for event in read_events(run, "fault", "resume"):
        if event["event"] == "fault":
            faults[int(event["step"])] += 1
            text = f"{'Stopped by' if event['fatal'] else 'Tried again after'} a fault: {event['message']}"
        else:
            changed = f", with another {', '.join(event['changes'])}" if event["changes"] else ""
            altered = (f"{name} had been changed." for name in event["altered"])
            text = " ".join([f"Resumed{changed}.", *altered, *(f"Passed over: {why}." for why in event["passed_over"])])
        if len(summary.events) < _MOST_EVENTS:
            summary.events.append((event["step"], shown(text)))
    summary.events += [(step, shown(f"Note: {text}.")) for step, text in read_limits(run)[:_MOST_EVENTS]]
    summary.events.sort(key=lambda event: event[0])
    summary.logged["faults"] = [(step, faults[step]) for step in range(1, min(max([summary.step, *faults]), 10**6) + 1)]
