"""What the two kinds of recipe share: an environment, and held-out scores before and after training."""

import abc
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vouchrl.audit.findings import Audit
from vouchrl.core.episode import Environment
from vouchrl.core.errors import InputError
from vouchrl.runs import held_out
from vouchrl.runs.events import last_event
from vouchrl.runs.ledger import Row
from vouchrl.train import ranks
from vouchrl.train.models import is_sharded
from vouchrl.train.recipe.schema import Env
from vouchrl.train.rollouts.chat import Chat
from vouchrl.train.rollouts.held_out import NO_SCORE, Scored, evaluate_constants, evaluate_model
from vouchrl.train.task_source import TaskSource

AUDIT_SECONDS = 60.0

log = logging.getLogger(__name__)


class RecipeTasks(TaskSource):
    """A recipe's `[env]`, opened. `context` is the most tokens that an episode may have."""

    def __init__(self, env: Env, environment: Environment, chat: Chat, context: int) -> None:
        self.env, self.environment, self.chat, self.context = env, environment, chat, context
        self._scores = dict.fromkeys(("before", "after", "constant"), NO_SCORE)

    def describe(self) -> dict[str, Any]:
        """The plan's `env`, as a dry run prints it."""
        counts = {name: getattr(self.environment, name) for name in ("training_tasks", "held_out_tasks")}
        return {"context": self.context, "rewards": self.environment.reward_names, **counts}

    @abc.abstractmethod
    def check(self, groups: int) -> None:
        """Refuse tasks that cannot be played, `groups` to a batch. Every rank calls it."""

    @abc.abstractmethod
    def audit(self, args: Any) -> tuple[Audit, str]:
        """A quick audit of the reward, and the name of what was audited."""

    @abc.abstractmethod
    def count_seen(self, played: Mapping[str, Sequence[Row]], run: Path | None) -> int:
        """How many held-out tasks are training tasks too, given the episodes of each score and the run, if any."""

    def hold_out_training_tasks(self) -> None:
        """Have `vouchrl eval` score the training tasks, since there are no held-out ones."""
        raise InputError("env.eval_episodes is 0, so there is nothing to score")

    def start(self, trainer: Any, resumed: bool) -> None:
        folder = trainer.run_session.folder
        self._scores |= ranks.on_main_rank(lambda: last_event(folder, "held_out").get("scores", {})) if resumed else {}
        if not is_sharded(trainer.args):  # sharded weights cannot generate until the loop has wrapped them
            self.before_first_step(trainer)

    def before_first_step(self, trainer: Any) -> None:
        if self._scores["before"] is NO_SCORE and self.environment.held_out_tasks:
            log.info("scoring %d held-out tasks", self.environment.held_out_tasks)
            scored = {"constant": evaluate_constants(trainer), "before": evaluate_model(trainer)}
            trainer.run_session.note("held_out", scores=self._keep(trainer, scored))

    def results(self, trainer: Any) -> dict[str, Any]:
        if not self.environment.held_out_tasks:
            return {"eval": self._scores}
        if not trainer.run_session.stopped_by:
            self._keep(trainer, {"after": evaluate_model(trainer, trainer.state.global_step, warn=True)})
        folder = trainer.run_session.folder
        seen = ranks.on_main_rank(lambda: self.count_seen(held_out.kept_episodes(folder), folder))
        return {"eval": {name: held_out.with_overlap(score, seen) for name, score in self._scores.items()}}

    def _keep(self, trainer: Any, scored: dict[str, Scored]) -> dict[str, Any]:
        """Write the episodes of these scores to the ledger. Returns their figures."""

        def write() -> None:
            for name, (_, rows) in scored.items():
                if rows:
                    held_out.write_episodes(trainer.run_session.folder, name, rows)

        ranks.on_main_rank(write)
        self._scores |= (figures := {name: score.figures for name, score in scored.items()})
        return figures
