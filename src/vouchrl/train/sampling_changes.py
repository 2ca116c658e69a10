"""The generation settings that a callback has changed since the run's plan was written."""

from typing import Any

from vouchrl.evidence.canonical import plain
from vouchrl.runs.plans import differences
from vouchrl.train.plans import sampling_settings

_OF_VLLM = (
    "generation_kwargs", "max_completion_length", "min_p", "repetition_penalty", "structured_outputs_regex",
    "temperature", "top_k", "top_p",
)  # fmt: skip


class SamplingChanges:
    """Reads and writes the trainer's generation settings as differences from the plan's."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._first_stops = self._stops()  # a plan leaves these out, since training rewrites the model's own
        self._first_of_vllm = self._vllm_settings()

    def read(self) -> dict[str, Any]:
        """Each setting that differs from the plan's, with its value now."""
        now = plain(sampling_settings(self._trainer) | self._stops())
        return {name: new for name, (_, new) in differences(self._planned(), now).items()} | self.of_vllm()

    def of_vllm(self) -> dict[str, Any]:
        """The part of `read` that is vLLM's. TRL keeps its settings apart, and here their names begin with `vllm.`."""
        return {name: new for name, (_, new) in differences(self._first_of_vllm, self._vllm_settings()).items()}

    def write(self, changes: dict[str, Any]) -> None:
        """Make the settings those of the plan with `changes`, which `read` gave."""
        config = getattr(self._trainer, "generation_config", self._trainer.model.generation_config)
        planned = self._planned() | self._first_of_vllm
        for name, value in ({name: planned.get(name) for name in self.read()} | changes).items():
            owner = self._trainer.vllm_generation if name.startswith("vllm.") else config
            vars(owner)[name.removeprefix("vllm.")] = value

    def _vllm_settings(self) -> dict[str, Any]:
        generation = getattr(self._trainer, "vllm_generation", None)
        return {f"vllm.{name}": plain(getattr(generation, name)) for name in _OF_VLLM if generation}

    def _planned(self) -> dict[str, Any]:
        return dict(self._trainer.run_session.planned_sampling | self._first_stops)

    def _stops(self) -> dict[str, Any]:
        return {"eos_token_id": plain(getattr(getattr(self._trainer, "generation_config", None), "eos_token_id", None))}
