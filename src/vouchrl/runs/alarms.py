"""The alarms that the watch has raised, and the held-out curve, as a run's log has them."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, cast

from vouchrl.core.text import cut, visible
from vouchrl.runs.events import standing_events


class Alarm(TypedDict):
    """docs/watch.md says what each key means."""

    kind: str
    step: int
    term: str
    message: str
    example: str
    episode: str
    reply: str
    first_step: int
    share: list[list[float]]
    checkpoint: str | None


def read_alarms(run: Path) -> list[Alarm]:
    alarms: list[Alarm] = []
    for event in standing_events(run, "alarm", "watch"):
        if event["event"] == "alarm":
            alarms.append(cast(Alarm, event["alarm"]))
        else:
            add_shares(alarms, event["step"], event.get("shares", {}))
    return alarms


def add_shares(alarms: Sequence[Alarm], step: int, shares: Mapping[str, float]) -> None:
    for alarm in alarms:
        if step > alarm["step"] and (name := f"{alarm['kind']}/{alarm['term']}") in shares:
            alarm["share"].append([step, shares[name]])


def read_curve(run: Path) -> list[dict[str, Any]]:
    """The held-out scores from before the first step, from each `grpo.eval_steps`, and from the end of each launch."""
    latest = {event["step"]: event for event in standing_events(run, "held_out_curve")}
    return [{name: event[name] for name in ("step", "mean", "interval")} for event in latest.values()]


def alarm_text(alarm: Alarm, run: Path) -> str:
    example = json.dumps(cut(alarm["example"], 200), ensure_ascii=False)
    step, share = alarm["share"][-1]
    if alarm["checkpoint"] is None:
        way_back = "No checkpoint is older than that. Mend the reward, and start a new run."
    else:
        way_back = f"Mend the reward, and go on with --start-from {shlex.quote(str(run / alarm['checkpoint']))}"
    return visible(
        f"Alarm at step {alarm['step']} [{alarm['kind']}]: {alarm['message']}.\n"
        f"  The text that earns the pay: {example}\n"
        f"  It first appeared at step {alarm['first_step']}, and is in {share:.0%} of the episodes of step {step:g}.\n"
        f"  {way_back}"
    )
