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
from vouchrl.train.last_step import LastStep


class Steps(TrainerCallback):
    """Tells the trainer of each step's end and each save.

    `end_step` gets the step's learning rate, epoch and seconds, and returns whether to save and stop.
    """

    def __init__(
        self, trainer: Any, end_step: Callable[[float, float, float], bool], saved: Callable[[], None]
    ) -> None:
        self._trainer, self._end_step, self._saved = trainer, end_step, saved
        self.last: LastStep | None = None
        """The end of the last step, for as long as the weights and the ledger both stand there."""

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.last = None

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.last = self.last and LastStep(self._trainer)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._began, self._epoch = time.perf_counter(), state.epoch

    def on_optimizer_step(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        self._rate = float(optimizer.param_groups[0]["lr"])

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._end_step(self._rate, self._epoch, time.perf_counter() - self._began):
            control.should_save = control.should_training_stop = True
        self.last = LastStep(self._trainer)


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
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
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
