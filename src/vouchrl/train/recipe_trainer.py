"""What a recipe adds to a sealed run: its environment's identity, and held-out scores before and after."""

import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from vouchrl.core.episode import Environment
from vouchrl.core.errors import InputError
from vouchrl.evidence.record import Record
from vouchrl.gym.identity import expect_after_restart
from vouchrl.gym.remote import RemoteEnvironment
from vouchrl.runs.events import last_event
from vouchrl.runs.ledger import Row, read_steps
from vouchrl.runs.plans import origin, read_plan
from vouchrl.train import ranks
from vouchrl.train.env_trainer import EnvironmentTrainer
from vouchrl.train.evaluation import NO_SCORE, evaluate_constants, evaluate_model
from vouchrl.train.models import is_sharded
from vouchrl.train.provenance import Tasks
from vouchrl.train.recipe_tasks import recipe_tasks
from vouchrl.train.recorded import mismatches, played_again

_EPISODES_PLAYED_AGAIN = 8

log = logging.getLogger(__name__)


class RecipeTrainer(EnvironmentTrainer):
    """`shown` is the plan's `env`."""

    def __init__(self, model: Any, environment: Environment, *, shown: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(model, environment, context=shown["context"], **kwargs)
        self._shown = shown
        self.scores = dict.fromkeys(("before", "after", "constant"), NO_SCORE)

    def _secrets(self) -> list[str | None]:
        return [*super()._secrets(), os.environ.get(self._shown.get("token_env") or "")]

    def _tasks(self) -> Tasks:
        return recipe_tasks(self.environment, self._shown, self._secrets())

    def _following_graders(self) -> AbstractContextManager[Callable[[], object]]:
        return nullcontext(lambda: None)  # they are in processes of their own

    def _check_resumable(self, seal: Record) -> None:
        """The probes' actions are guesses and may never earn anything, so the run's own episodes are played too."""
        run = seal.path.parent.parent
        plan = read_plan(run)
        if not plan["bound"].get("env.repeatable"):
            return
        rows: list[Row] = []
        for step in read_steps(run, origin(plan), ranks=1):
            scored = [row for row in step.episodes if row["reward"] is not None and None not in row["actions"]]
            rows = list({row["reward"]: row for row in [*rows, *scored]}.values())[-_EPISODES_PLAYED_AGAIN:]
            if step.number == seal.predicate["step"]:
                break

        def differences() -> list[str]:
            again = played_again(self.environment, self.chat, rows, self.context)
            return [] if any(episode.scores["env"] is None for episode in again) else list(mismatches(rows, again))

        if (found := differences()) and found == differences():
            raise InputError(
                f"cannot resume {run}: the environment is different: {found[0]}; undo that, or use another folder"
            )

    def _before_training(self, resumed: bool) -> None:
        scores = ranks.on_main(lambda: last_event(self._folder, "held_out").get("scores")) if resumed else None
        self.scores |= scores or {}
        if isinstance(self.environment, RemoteEnvironment):
            expect_after_restart(self.environment, read_plan(self._folder)["env"]["identity"])
        self._awaits_scoring = scores is None and bool(self.environment.held_out_tasks)
        if not is_sharded(self.args):
            self._score_start()

    def _run_epoch(self, **loop: Any) -> None:
        if self.state.global_step == 0:
            self._score_start()  # sharded weights cannot generate until the loop has wrapped them
        super()._run_epoch(**loop)

    def _score_start(self) -> None:
        if self._awaits_scoring:
            log.info("scoring %d held-out tasks", self.environment.held_out_tasks)
            scores = {"constant": evaluate_constants(self), "before": evaluate_model(self)}
            self._note("held_out", scores=scores)
            self.scores, self._awaits_scoring = self.scores | scores, False

    def _after_training(self) -> dict[str, Any]:
        if self.environment.held_out_tasks and not self._stopped_by:
            self.scores["after"] = evaluate_model(self, warn=True)
        return {**super()._after_training(), "eval": self.scores}
