"""What a page shows of one record, gathered in one pass over its files."""

import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vouchrl.core.errors import MALFORMED, CheckFailed, described
from vouchrl.core.prompts import as_text
from vouchrl.core.text import cut
from vouchrl.evidence.canonical import parse
from vouchrl.evidence.files import is_plain_file
from vouchrl.evidence.keys import key_id
from vouchrl.evidence.record import GENERATIONS, RESULT, Record, read_record
from vouchrl.runs.events import read_events
from vouchrl.runs.layout import INPUTS
from vouchrl.runs.ledger import Row, read_steps
from vouchrl.runs.plans import Plan, origin, read_plan
from vouchrl.runs.reported import are_held_out

Points = list[tuple[float, float]]

_LONGEST_TEXT = 2000
_MOST_TURNS = 24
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
    kind: str = ""
    status: str = ""
    step: int = 0
    scores: dict[str, Any] = field(default_factory=dict)
    reward: Points = field(default_factory=list)
    signal: Points = field(default_factory=list)
    length: Points = field(default_factory=list)
    faults: Points = field(default_factory=list)
    events: list[tuple[Any, str]] = field(default_factory=list)
    samples: list[dict[str, Any]] = field(default_factory=list)
    provenance: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    stated: dict[str, str] = field(default_factory=dict)
    """What the plan says, and no check can show."""
    scored_on: str = "Held out"
    result: dict[str, Any] = field(default_factory=dict)
    """The result of a check, or the result of the audit that a run began with."""
    generations: list[dict[str, Any]] = field(default_factory=list)
    unreadable: str | None = None


def summarise(source: Path, verdict: dict[str, Any]) -> Summary:
    """All that can be read of the record `source`. A damaged run still gets a page, which shows its verdict."""
    summary = Summary(source.absolute().parent.name, verdict)
    try:
        record = read_record(source)
        summary.provenance = {"record": record.sha256, "signer": key_id(record.key), "kind": record.kind}
        summary.kind = record.kind
        if record.kind == "run":
            _add_run(summary, record)
        elif RESULT in record.files:
            summary.result = record.result()
            if record.kind == "lineage" and is_plain_file(steps := source.with_name(GENERATIONS)):
                summary.generations = [parse(line) for line in steps.read_bytes().splitlines()]
            summary.provenance |= {
                name: _cut(summary.result[name]) for name in _ABOUT_A_RESULT if summary.result.get(name) is not None
            }
        else:
            summary.provenance |= {name: as_text(value) for name, value in record.predicate.get("run", {}).items()}
    except (CheckFailed, OSError, *MALFORMED) as error:
        summary.unreadable = str(error) if isinstance(error, CheckFailed) else described(error)
    return summary


def _add_run(summary: Summary, record: Record) -> None:
    run, facts = record.path.parent, record.predicate
    plan = read_plan(run)
    summary.status, summary.step = facts["status"], int(facts["step"])
    summary.scores = {
        name: {**score, "mean": float(score["mean"]), "interval": [float(end) for end in score["interval"] or []]}
        for name, score in (facts.get("eval") or {}).items()
        if score["mean"] is not None
    }
    summary.result = {"target": "the audit of the reward", **facts["audit"]}
    summary.result["went_on"] = summary.result.get("verdict") == "fail"
    if not are_held_out(summary.scores, summary.verdict.get("warnings", [])):
        summary.scored_on = "On tasks seen in training"
    _add_plan(summary, plan, facts["weights_sha256"])
    if first := origin(plan).step:
        summary.events.append((first, "Began from another trainer's checkpoint. Nothing before it is vouched for."))
    _add_events(summary, run)
    ends: list[list[Row]] = []
    for step in read_steps(run, origin(plan)):
        groups = defaultdict(list)
        for row in step.episodes:
            groups[row["batch"], row["group"]].append(row)
        if not groups:
            continue
        if rewards := [row["reward"] for row in step.episodes if row["reward"] is not None]:
            summary.reward.append((step.number, statistics.fmean(rewards)))
        signals = [len({row["reward"] for row in rows} - {None}) > 1 for rows in groups.values()]
        summary.signal.append((step.number, statistics.fmean(signals)))
        summary.length.append((step.number, statistics.fmean(sum(row["mask"]) for row in step.episodes)))
        ends[1:] = [list(groups.values())[signals.index(True) if any(signals) else 0]]
    for rows in ends:
        ranked = sorted(rows, key=lambda row: row["reward"] or 0, reverse=True)
        summary.samples += [
            _sample(row) for row in ranked[:1] + ranked[-1:] * (ranked[0]["reward"] != ranked[-1]["reward"])
        ]


def _add_plan(summary: Summary, plan: Plan, weights: str | None) -> None:
    """What a claim covers is provenance or a setting. The rest of the plan is only stated."""
    model, every = plan["model"], dict(sorted({**plan["recorded"], **plan["bound"]}.items()))
    shown: dict[str, Any] = {"weights": weights, "model.source": model["source"], "model.adapter": model.get("adapter")}
    shown |= {name: sha256 for name, sha256 in plan["files"].items() if name.startswith(f"{INPUTS}/")}
    shown["model.generation"] = {k: v for k, v in every["model.generation"].items() if not k.startswith("output_")}
    for name, value in (shown | every | shown).items():
        if name.startswith(("grpo.", "lora.")):
            summary.settings |= {name: _cut(value, 300)} if name in plan["bound"] else {}
        elif value not in (None, {}, []):
            is_checked = name in shown or (name in plan["bound"] and not name.startswith(_ONLY_STATED))
            (summary.provenance if is_checked else summary.stated)[name] = _cut(value, 300)


def _add_events(summary: Summary, run: Path) -> None:
    faults: Counter[int] = Counter()
    for event in read_events(run):
        if event["event"] == "fault":
            faults[int(event["step"])] += 1
            text = f"{'Stopped by' if event['fatal'] else 'Tried again after'} a fault: {event['message']}"
        elif event["event"] == "resume":
            changed = f", with another {', '.join(event['changes'])}" if event["changes"] else ""
            altered = (f"{name} had been changed." for name in event["altered"])
            text = " ".join([f"Resumed{changed}.", *altered, *(f"Passed over: {why}." for why in event["passed_over"])])
        else:
            continue
        if len(summary.events) < _MOST_EVENTS:
            summary.events.append((event["step"], _cut(text)))
    summary.faults = [(step, faults[step]) for step in range(1, min(max([summary.step, *faults]), 10**6) + 1)]


def _sample(row: Row) -> dict[str, Any]:
    prompt = [{"role": "prompt", "content": row["prompt"]}] if isinstance(row["prompt"], str) else row["prompt"]

    def turns(messages: list[dict[str, Any]]) -> list[tuple[str, str]]:
        return [
            (_cut(m.get("role")), _cut(m.get("tool_calls") or m.get("content", ""))) for m in messages[:_MOST_TURNS]
        ]

    facts = {name: row[name] for name in ("step", "id", "reward", "advantage")}
    return {**facts, "context": turns(prompt[:-1]), "prompt": turns(prompt[-1:]), "turns": turns(row["messages"])}


def _cut(value: Any, most: int = _LONGEST_TEXT) -> str:
    return cut(as_text(value), most)
