"""The state that training carries from step to step, and how far apart two such states are."""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from vouchrl.train.checkpoint_weights import keeping_settings
from vouchrl.train.digests import tensors_digest
from vouchrl.train.saved_state import has_reference, load_reference
from vouchrl.train.trl.replay import CONTROLLER, load_weights

Snapshot = dict[str, Any]
Gaps = dict[str, tuple[float, float]]
"""For each measure of two states, their distance and the first one's size. The weights come first."""

WEIGHTS = "weights"
_MOST_IN_MEMORY = 2**25  # bytes of weights; with its optimiser, a copy is three times that


def norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(float(tensor.detach().float().norm()) for tensor in tensors))


def distance(first: Iterable[Tensor], second: Iterable[Tensor]) -> float:
    return norm(a.detach().float() - b.detach().to(a.device).float() for a, b in zip(first, second, strict=True))


class TrainingState:
    """A replay trainer's weights, optimiser, reference model and entropy controller."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.weights: list[Tensor] = [weight for group in trainer.optimizer.param_groups for weight in group["params"]]
        self._frozen: str | None = None

    @property
    def controller(self) -> dict[str, Any]:
        return {name: copy.copy(getattr(self._trainer, name)) for name in CONTROLLER}

    @controller.setter
    def controller(self, fields: dict[str, Any]) -> None:
        vars(self._trainer).update(fields)

    def _reference(self) -> list[Tensor]:
        if self._trainer.args.sync_ref_model:
            return list(self._trainer.ref_model.parameters())
        return [weight for name, weight in self._trainer.model.named_parameters() if ".ref." in name]

    def now(self) -> Snapshot:
        """It shares its tensors with the trainer."""
        parts = {WEIGHTS: self.weights, "reference": self._reference()}
        live = {name: [tensor.detach() for tensor in tensors] for name, tensors in parts.items()}
        return live | {"optimizer": self._trainer.optimizer.state_dict(), "controller": self.controller}

    def save(self, file: Path) -> Snapshot:
        """A copy. A large one is kept in `file`, and not in memory."""
        if sum(weight.nbytes for weight in self.weights + self._reference()) <= _MOST_IN_MEMORY:
            return copy.deepcopy(self.now())
        file.unlink(missing_ok=True)
        torch.save(self.now(), file)
        return dict(torch.load(file, map_location="cpu", weights_only=True, mmap=True))

    @torch.no_grad()
    def restore(self, snapshot: Snapshot) -> None:
        for name in (WEIGHTS, "reference"):
            for own, saved in zip(self.now()[name], snapshot[name], strict=True):
                own.copy_(saved)
        self._trainer.optimizer.load_state_dict(copy.deepcopy(snapshot["optimizer"]))
        self.controller = snapshot["controller"]

    def load(self, checkpoint: Path) -> bool:
        """Load `checkpoint`, but none of its optimiser's settings. Returns whether it left the frozen weights alone."""
        trainer, is_adapter_alone = self._trainer, _has_adapter_alone(checkpoint)
        self._frozen = self._frozen or (None if is_adapter_alone else self._frozen_digest())
        load_weights(trainer, checkpoint)
        if trainer.args.sync_ref_model and has_reference(checkpoint):
            load_reference(trainer.ref_model, checkpoint)
        if (file := checkpoint / "optimizer.pt").is_file():
            states = torch.load(file, map_location="cpu", weights_only=True)["state"]
            with keeping_settings(trainer.optimizer):
                trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": states})
        return is_adapter_alone or self._frozen == self._frozen_digest()

    def _frozen_digest(self) -> str:
        tensors = self._trainer.model.state_dict(keep_vars=True).items()
        return tensors_digest((name, one) for name, one in tensors if not one.requires_grad and ".ref." not in name)

    def counted_steps(self) -> set[float]:
        """How many steps the optimiser believes that it has taken, which its bias correction follows."""
        return {float(state["step"]) for state in self._trainer.optimizer.state.values() if "step" in state}


def _has_adapter_alone(checkpoint: Path) -> bool:
    if not (file := checkpoint / "adapter_model.safetensors").is_file():
        return False
    with safe_open(file, "pt") as tensors:
        return all(".lora_" in name for name in tensors.keys())  # noqa: SIM118


def _measures(snapshot: Snapshot) -> dict[str, Iterator[Tensor]]:
    saved = snapshot["optimizer"]
    states = [state for _, state in sorted(saved["state"].items())]
    found = {WEIGHTS: iter(snapshot[WEIGHTS]), "reference model": iter(snapshot["reference"])}

    def values(name: str) -> Iterator[Tensor]:
        return (state[name] for state in states if name in state)

    for name in {name for state in states for name, value in state.items() if torch.is_tensor(value) and value.ndim}:
        found[f"optimiser's {name}"] = values(name)
    if {"optimiser's exp_avg", "optimiser's exp_avg_sq"} <= found.keys():
        # Adam divides by its second moment, so entries too small to show in a norm can decide the next steps.
        floor = saved["param_groups"][0]["eps"]
        found["optimiser's step size"] = ((square.float().sqrt() + floor).log() for square in values("exp_avg_sq"))
        pairs = zip(values("exp_avg"), values("exp_avg_sq"), strict=True)
        found["optimiser's next step"] = (mean / (square.float().sqrt() + floor) for mean, square in pairs)
    return found


def gaps(first: Snapshot, second: Snapshot) -> Gaps:
    ours, theirs, found = _measures(first), _measures(second), {}
    for name in sorted(ours.keys() | theirs.keys(), key=lambda name: (name != WEIGHTS, name)):
        parts = [
            (distance([a], [b]), norm([a])) if a is not None and b is not None and a.shape == b.shape else (math.inf, 0)
            for a, b in itertools.zip_longest(ours.get(name, ()), theirs.get(name, ()))
        ]
        found[name] = math.hypot(*(gap for gap, _ in parts)), math.hypot(*(size for _, size in parts))
    return found
