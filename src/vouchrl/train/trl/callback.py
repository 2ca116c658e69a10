"""Following TRL's loop from step to step, for the ledger and for sealing the last whole step after a fault."""

import copy
import logging
import math
import random
import time
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback

from vouchrl.runs.ledger import StepLine

_TOO_LATE = (
    "a callback changed the generation settings after checkpoint-%d was sealed, so a resume from it would miss that; "
    "change them in on_step_end"
)

log = logging.getLogger(__name__)


class LastStep:
    """The trainer's state at the end of a step.

    Until its update, the next step changes no weight and no optimiser state, so this needs no copy of those.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._device, self._saved = trainer, trainer.args.device, trainer.grpo_state()
        names = ("entropy_coef", "_last_world_entropy")
        self._fields = {name: copy.copy(getattr(trainer, name)) for name in names if hasattr(trainer, name)}
        self._tokens_seen = trainer.state.num_input_tokens_seen
        self._python, self._numpy, self._torch = random.getstate(), np.random.get_state(), torch.get_rng_state()
        is_cpu = self._device.type == "cpu"
        self._accelerator = None if is_cpu else torch.get_device_module(self._device).get_rng_state(self._device)

    def restore(self) -> None:
        vars(self._trainer).update(self._fields)
        self._trainer.restore_grpo_state(self._saved)
        self._trainer.state.num_input_tokens_seen = self._tokens_seen
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        if self._accelerator is not None:
            torch.get_device_module(self._device).set_rng_state(self._accelerator, self._device)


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

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.last = None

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
        if trainer.run_session.end_step(line, trainer.reward_weights.tolist(), time.perf_counter() - self._began):
            control.should_save = control.should_training_stop = True
        self.last = LastStep(trainer)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.last = self.last and LastStep(self._trainer)

    on_log = on_evaluate

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._warn_of_late_changes(state)

    def _warn_of_late_changes(self, state: Any) -> None:
        is_sealed = self._trainer.run_session.is_sealed(step := state.global_step)
        if is_sealed and step < state.max_steps and self._trainer.sampling_changes.read() != self.sealed_sampling:
            self.sealed_sampling = self._trainer.sampling_changes.read()
            log.warning(_TOO_LATE, step)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer.run_session.warn_if_checkpoint_changed()
        self._warn_of_late_changes(state)
