"""Following TRL's loop from step to step, for the run's session."""

import copy
import logging
import math
import time
from typing import Any

from transformers import TrainerCallback

from vouchrl.runs.ledger import StepLine
from vouchrl.train.trl.last_step import LastStep

_FIGURES = ("entropy", "kl")
_TOO_LATE = (
    "a callback changed the generation settings after checkpoint-%d was sealed, so a resume from it would miss that; "
    "change them in on_step_end"
)

log = logging.getLogger(__name__)


class SessionCallback(TrainerCallback):
    """Tells the trainer's session of each step's end and each save."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.grad_norm: Any = None
        self.last: LastStep | None = None
        """The state after the last finished step. It is None once the weights have begun to change."""
        self.sealed_sampling: dict[str, Any] | None = None
        """The changes to the generation settings that the newest checkpoint holds."""

    def restore_sampling(self) -> None:
        """On resuming, undo what other callbacks have done to the generation settings on being called again."""
        if self.sealed_sampling is not None:
            self._trainer.sampling_changes.write(self.sealed_sampling)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.restore_sampling()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._began, self._epoch = time.perf_counter(), state.epoch
        self._trainer.micro_batches = []
        self._logged = {name: len(self._trainer._metrics["train"].get(name, ())) for name in _FIGURES}

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.last = None
        self._trainer.path_choice.prompts.clear()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        self._rate = float(optimizer.param_groups[0]["lr"])

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, norm = self._trainer, math.nan if self.grad_norm is None else float(self.grad_norm)
        line = StepLine(
            step=state.global_step,
            epoch=self._epoch,
            max_steps=state.max_steps,
            learning_rate=self._rate,
            grad_norm=norm if math.isfinite(norm) else None,
            micro_batches=[[episode.id for episode in micro_batch] for micro_batch in trainer.micro_batches],
        )
        session, metrics = trainer.run_session, trainer._metrics["train"]
        new = {name: metrics.get(name, [])[before:] for name, before in self._logged.items()}
        figures = {name: sum(own) / len(own) for name, own in new.items() if own and math.isfinite(sum(own))}
        session.end_step(line, trainer.reward_weights.tolist(), time.perf_counter() - self._began, figures)
        self.last = LastStep(trainer)
        trainer.run_tasks.after_step(trainer)
        for name, value in session.metrics.items():
            metrics[name] = [value] if name == "watch/alarms" else [*metrics[name], value]
        if session.news:  # past the trainer's own log, whose history a grader may read
            trainer.callback_handler.on_log(args, state, copy.copy(control), dict(session.news))
            session.news.clear()
        if session.must_stop:
            control.should_save = control.should_training_stop = True
            control.should_log |= session.is_alarmed

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.last = self.last and LastStep(self._trainer)

    on_log = on_evaluate

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._warn_of_late_changes(state)

    def _warn_of_late_changes(self, state: Any) -> None:
        if not self._trainer.run_session.is_sealed(step := state.global_step) or step >= state.max_steps:
            return
        if (changes := self._trainer.sampling_changes.read()) != self.sealed_sampling:
            self.sealed_sampling = changes
            log.warning(_TOO_LATE, step)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer.run_session.warn_if_checkpoint_changed()
        self._warn_of_late_changes(state)
