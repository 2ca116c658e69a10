"""Where a run's tasks and scores come from: a script's own objects, or a recipe's environment."""

from collections.abc import Sequence
from typing import Any, Protocol

from vouchrl.evidence.record import Record
from vouchrl.runs.task_binding import TaskBinding


class TaskSource(Protocol):
    """What the trainer needs from a script's or a recipe's tasks. Only `bind` is required."""

    secrets: Sequence[str | None] = ()
    """Values that must not be stored, besides those that the detector of secrets finds."""

    def bind(self, trainer: Any) -> TaskBinding: ...

    def check_resumable(self, trainer: Any, seal: Record) -> None:
        """Raise if something that the plan cannot show has changed since `seal`."""
        return

    def start(self, trainer: Any, resumed: bool) -> None:
        """Called once the run is open, and before any checkpoint is loaded."""
        return

    def user_code(self, trainer: Any) -> dict[str, Any]:
        """The functions and objects in this process that decide episodes and scores, by their names in the plan."""
        return {}

    def before_first_step(self, trainer: Any) -> None:
        """Called once the loop has wrapped the model."""
        return

    def results(self, trainer: Any) -> dict[str, Any]:
        """Facts for the run's record."""
        return {}
