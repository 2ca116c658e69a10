"""Going back to the end of the last whole step, so that it can be sealed when the next one fails.

Until its update a step changes no weight and no optimiser state, so only counters and random states need keeping.
"""

import copy
import random
from typing import Any

import numpy as np
import torch

_FIELDS = ("_step", "_buffered_inputs", "_epoch_start", "_evaluation_batches", "entropy_coef", "_last_world_entropy")
_CHANGED_IN_PLACE = ("checks", "curriculum")


class LastStep:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._device = trainer, trainer.args.device
        self._fields = {name: getattr(trainer, name) for name in _FIELDS if hasattr(trainer, name)}
        self._fields |= {name: copy.deepcopy(getattr(trainer, name)) for name in _CHANGED_IN_PLACE}
        self._tokens_seen = trainer.state.num_input_tokens_seen
        self._python, self._numpy, self._torch = random.getstate(), np.random.get_state(), torch.get_rng_state()
        is_cpu = self._device.type == "cpu"
        self._accelerator = None if is_cpu else torch.get_device_module(self._device).get_rng_state(self._device)

    def restore(self) -> None:
        vars(self._trainer).update(self._fields)
        self._trainer.state.num_input_tokens_seen = self._tokens_seen
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        if self._accelerator is not None:
            torch.get_device_module(self._device).set_rng_state(self._accelerator, self._device)
