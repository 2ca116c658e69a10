"""Continuing a wandb run under its id when a run resumes, and sending it alarms."""

from pathlib import Path
from typing import Any

from vouchrl.runs.events import last_event


def continue_wandb(run: Path, args: Any) -> None:
    if "wandb" in args.report_to and (earlier := last_event(run, "wandb")):
        import wandb

        if wandb.run is None:
            place = {name: earlier[name] or None for name in ("id", "project", "entity")}
            wandb.init(**place, name=args.run_name, resume="allow")


def wandb_run_ids(args: Any) -> dict[str, Any] | None:
    if "wandb" in args.report_to:
        import wandb

        if wandb.run is not None:
            return {"id": wandb.run.id, "project": wandb.run.project, "entity": wandb.run.entity}
    return None


def alert_wandb(args: Any, text: str) -> None:
    if "wandb" in args.report_to:
        import wandb

        if wandb.run is not None:
            wandb.run.alert("vouchrl raised an alarm", text[:4000], "WARN", wait_duration=0)
