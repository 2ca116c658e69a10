"""Sealing the last whole step after a fault, from a copy of the trainer's state at that step's end."""

import copy
import logging
import random
from typing import Any

import numpy as np
import torch

from vouchrl.core.errors import CheckFailed, Fault, InputError, described
from vouchrl.train import ranks
from vouchrl.train.models import is_finite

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


def seal_last_step(trainer: Any, last: LastStep | None, error: Exception, trial: Any) -> None:
    """After a fault, seal the finished steps. That needs every rank, and weights that have not diverged."""
    step = trainer.state.global_step
    if ranks.size() == 1:
        is_fault = isinstance(error, Fault | OSError | MemoryError)
    else:  # an error of any other library reaches the other ranks as a fault
        is_fault = getattr(error, "is_shared", False) and not isinstance(error, CheckFailed | InputError)
    if not last or not is_fault or trainer.run_session.is_sealed(step):
        return
    try:
        if all(ranks.all_gather(is_finite(trainer.model))):
            last.restore()
            trainer._save_checkpoint(trainer.model_wrapped, trial)
            sequel = "so the same launch again goes on from there"
            if trainer.args.save_only_model:
                sequel = "but save_only_model leaves nothing to resume from"
            log.warning("sealed step %d, %s", step, sequel)
            trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
    except Exception as second:  # the first error is the one to raise
        log.warning("could not seal step %d: %s", step, described(second))
