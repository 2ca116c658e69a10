"""Where a run's tasks and scores come from: a script's own objects, or a recipe's environment."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

from vouchrl.core.episode import Score
from vouchrl.evidence.record import Record
from vouchrl.runs.task_binding import TaskBinding
from vouchrl.watch.bench import Bench
from vouchrl.watch.seen import Seen


class TaskSource(Protocol):
    """What the trainer needs from a script's or a recipe's tasks. Only `bind` and `bench` are required."""

    secrets: Sequence[str | None] = ()
    """Values that must not be stored, besides those that the detector of secrets finds."""
    has_check_reward: bool = False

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
        """Called once in each launch, when the loop has wrapped the model and loaded any checkpoint."""
        return

    def after_step(self, trainer: Any) -> None:
        """Called on every rank once a step is in the ledger, and before its checkpoint is saved."""
        return

    def before_record(self, run: Path) -> None:
        """Called on every rank as the launch ends, however it does."""
        return

    def bench(self, trainer: Any, weights: Mapping[str, float], stack: ExitStack) -> Bench:
        """For the watch to grade replies again with. `weights` has the terms, and what it opens ends with `stack`."""

    def check_scores(self, trainer: Any, episodes: Sequence[Seen]) -> list[Score]:
        """The scores of the grader that is never trained on, or none if there is no such grader."""
        return []

    def results(self, trainer: Any) -> dict[str, Any]:
        """Facts for the run's record."""
        return {}
