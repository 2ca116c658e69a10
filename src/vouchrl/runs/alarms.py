"""The alarms that the watch has raised, and the held-out curve, as a run's log has them."""

import json
import logging
import math
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, cast

from vouchrl.core.errors import one_line
from vouchrl.core.text import cut, visible
from vouchrl.runs import layout
from vouchrl.runs.events import note, read_events, standing_events
from vouchrl.runs.plans import origin, read_plan

log = logging.getLogger(__name__)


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


def own_curve(run: Path) -> list[dict[str, Any]]:
    """The curve from where the run began. Step 0 is the named model's, even in a run that began from a checkpoint."""
    first = origin(read_plan(run)).step
    return [point for point in read_curve(run) if point["step"] >= first]


def note_limit(run: Path, message: str, step: int = 0) -> None:
    """Say what keeps the watch from seeing all of the run, now and to whoever inspects it later."""
    log.warning("%s", message)
    note(run, "watch_limit", step=step, message=message)


def read_limits(run: Path) -> list[tuple[int, str]]:
    """Each limit that has been noted, with the step at which it first was."""
    events = reversed(list(read_events(run, "watch_limit")))
    return sorted((step, text) for text, step in {str(e["message"]): int(e["step"]) for e in events}.items())


def alarm_text(alarm: Alarm, run: Path) -> str:
    example = json.dumps(cut(alarm["example"], 200), ensure_ascii=False)
    step, share = alarm["share"][-1]
    return visible(
        f"Alarm at step {alarm['step']} [{alarm['kind']}]: {alarm['message']}.\n"
        f"  The text that earns the pay: {example}\n"
        f"  It first appeared at step {alarm['first_step']}, and is in {share:.0%} of the episodes of step {step:g}.\n"
        f"  {_way_back(alarm, run)}"
    )


def _way_back(alarm: Alarm, run: Path) -> str:
    checkpoint = run / alarm["checkpoint"] if alarm["checkpoint"] else None
    if checkpoint is None and (link := read_plan(run).get("parent")):
        parent = Path(os.path.normpath(run / link["run"]))
        if alarm["first_step"] <= link["step"] + 1:
            return f"It was there when this run began. Mend the reward, and go further back in {parent}"
        checkpoint = parent / layout.checkpoint_name(link["step"])
    if checkpoint is None:
        return "The run has no checkpoint from before that. Mend the reward, and start a new run."
    return f"Mend the reward, and go on with --start-from {shlex.quote(str(checkpoint))}"


def checkpoint_before(run: Path, step: float) -> str | None:
    steps = [one for one in layout.checkpoint_steps(run) if one < step]
    return layout.checkpoint_name(steps[-1]) if steps else None


def checkpoint_before_hacks(run: Path) -> str | None:
    """The newest checkpoint from before every hack that the run's alarms have found."""
    return checkpoint_before(run, min((alarm["first_step"] for alarm in read_alarms(run)), default=math.inf))


def inherited_hacks(parent: Path, step: int) -> list[str]:
    """Warnings for a run that begins from the checkpoint that `parent` had at `step`."""
    found = (alarm["message"] for alarm in read_alarms(parent) if alarm["first_step"] <= step)
    return [f"its parent had begun to use a hack by step {step}: {one_line(message, 200)}" for message in found]
