"""The generation settings that a callback has changed since the run's plan was written."""

from typing import Any

from vouchrl.evidence.canonical import plain
from vouchrl.runs.plans import differences
from vouchrl.train.plans import sampling_settings


class SamplingChanges:
    """Reads and writes the trainer's generation settings as differences from the plan's."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._first_stops = self._stops()  # a plan leaves these out, since training rewrites the model's own

    def read(self) -> dict[str, Any]:
        """Each setting that differs from the plan's, with its value now."""
        now = plain(sampling_settings(self._trainer) | self._stops())
        return {name: new for name, (_, new) in differences(self._planned(), now).items()}

    def write(self, changes: dict[str, Any]) -> None:
        """Make the settings those of the plan with `changes`, which `read` gave."""
        config = getattr(self._trainer, "generation_config", self._trainer.model.generation_config)
        vars(config).update({name: self._planned().get(name) for name in self.read()} | changes)

    def _planned(self) -> dict[str, Any]:
        return dict(self._trainer.run_session.planned_sampling | self._first_stops)

    def _stops(self) -> dict[str, Any]:
        return {"eos_token_id": plain(getattr(getattr(self._trainer, "generation_config", None), "eos_token_id", None))}
