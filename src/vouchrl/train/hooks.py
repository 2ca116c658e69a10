"""Small things that the sealed trainer wraps round TRL's loop."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import TrainerCallback

from vouchrl.core.errors import Fault, VouchError
from vouchrl.runs.events import last_event


class Steps(TrainerCallback):
    """Calls `end_step` with each step's learning rate, epoch and seconds. It returns whether to save and stop."""

    def __init__(self, end_step: Callable[[float, float, float], bool]) -> None:
        self._end_step = end_step

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._began, self._epoch = time.perf_counter(), state.epoch

    def on_optimizer_step(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        self._rate = float(optimizer.param_groups[0]["lr"])

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._end_step(self._rate, self._epoch, time.perf_counter() - self._began):
            control.should_save = control.should_training_stop = True


def continue_wandb(run: Path, args: Any) -> None:
    if "wandb" in args.report_to and (earlier := last_event(run, "wandb")):
        import wandb

        if wandb.run is None:
            place = {name: earlier[name] or None for name in ("id", "project", "entity")}
            wandb.init(**place, name=args.run_name, resume="allow")


def wandb_place(args: Any) -> dict[str, Any] | None:
    if "wandb" in args.report_to:
        import wandb

        if wandb.run is not None:
            return {"id": wandb.run.id, "project": wandb.run.project, "entity": wandb.run.entity}
    return None


@contextlib.contextmanager
def changed(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


@contextlib.contextmanager
def disk_faults(folder: Path) -> Iterator[None]:
    """Name a full disk as such. Each library that writes reports one in its own way."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        signs = ("No space left", "quota exceeded", "File too large", "unexpected pos", "file write failed")
        if isinstance(error, VouchError) or not any(sign in str(error) for sign in signs):
            raise
        raise Fault(f"no room to write in {folder}; what was sealed is whole, so make room and run again") from error
