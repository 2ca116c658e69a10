"""Which rows each batch is trained on, without torch. Tests hold it to TRL's sampler."""

import math

import numpy as np

from vouchrl.runs.plans import Plan, groups_of, origin

_MOST_SWAPS = 10**8  # to catch up with an adopted run


class TaskOrder:
    """The order of a data set of `count` rows. Batches have to be asked for in the order in which they are played."""

    def __init__(self, plan: Plan, count: int) -> None:
        settings = self._settings = plan["grpo"]
        self._count, self._groups = count, groups_of(plan)
        self._batches = count // self._groups
        self._micro_steps = settings["steps_per_generation"] * settings["num_iterations"]
        accumulation, first = settings["gradient_accumulation_steps"], origin(plan).step
        self.steps_per_epoch: int = math.ceil(self._batches * self._micro_steps / accumulation)
        # An adopted run counts its batches as if no epoch had ended in a short step.
        epochs, steps = divmod(first, self.steps_per_epoch)
        self._counted_from = first * accumulation
        self._begins_at = epochs * self._batches * self._micro_steps + steps * accumulation
        self._twister = np.random.RandomState(settings["seed"] % 2**32)
        self._epoch, self._order = -1, list(range(count))

    def rows(self, batch: int) -> list[int]:
        micro_step = self._begins_at + max(batch * self._micro_steps - self._counted_from, 0)
        epoch, place = divmod(micro_step // self._micro_steps, self._batches)
        if (epoch - self._epoch) * max(self._count, 1000) > _MOST_SWAPS and epoch > self._epoch + 1:
            raise ValueError(f"batch {batch} is too many epochs on")
        while self._epoch < epoch and self._settings["shuffle_dataset"]:
            self._epoch, self._order = self._epoch + 1, self._permutation()
        return self._order[place * self._groups : (place + 1) * self._groups]

    def epoch_before(self, step: int) -> float:
        """What the trainer's state has as its `epoch` when `step` begins."""
        epochs, steps = divmod(step - 1, self.steps_per_epoch)
        return float(
            epochs + steps * self._settings["gradient_accumulation_steps"] / (self._batches * self._micro_steps)
        )

    def _permutation(self) -> list[int]:
        """`torch.randperm` on the CPU: a Fisher-Yates shuffle with one word of the Mersenne Twister for each swap."""
        order = list(range(self._count))
        words = self._twister.randint(2**32, size=self._count - 1, dtype=np.uint32)
        for place, word in enumerate(words.tolist()):
            other = place + word % (self._count - place)
            order[place], order[other] = order[other], order[place]
        return order
