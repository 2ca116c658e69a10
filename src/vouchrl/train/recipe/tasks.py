"""What the two kinds of recipe share: an environment, its held-out scores, and a grader that only checks."""

import abc
import functools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vouchrl.audit.findings import Audit
from vouchrl.core.episode import Environment, Episode, Score
from vouchrl.core.errors import InputError
from vouchrl.core.retry import retrying
from vouchrl.core.seeds import HELD_OUT_SEEDS
from vouchrl.grading.process import Grader
from vouchrl.runs import held_out, layout
from vouchrl.runs.advantages import weights_of
from vouchrl.runs.alarms import own_curve
from vouchrl.runs.events import last_event
from vouchrl.runs.ledger import Row
from vouchrl.runs.plans import origin, read_plan
from vouchrl.runs.schedule import BIASED_BY_REST, Schedule
from vouchrl.runs.task_binding import TaskBinding
from vouchrl.train import ranks
from vouchrl.train.grader_copies import keeping_random_states
from vouchrl.train.models import is_sharded
from vouchrl.train.recipe.graders import RecipeGraders
from vouchrl.train.recipe.schema import Env, Sampling
from vouchrl.train.rollouts.chat import Chat
from vouchrl.train.rollouts.held_out import NO_SCORE, Scored, evaluate_constants, evaluate_model
from vouchrl.train.rollouts.policy import ChatPolicy
from vouchrl.train.samplers.protocol import Request, Sample, Sampler
from vouchrl.train.task_source import TaskSource
from vouchrl.train.trl.internals import patched
from vouchrl.watch.seen import Seen

AUDIT_SECONDS = 60.0

log = logging.getLogger(__name__)


class _Asked(Exception):
    """An episode has come to its first reply."""


class _NoSampler(Sampler):
    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        raise _Asked


class RecipeTasks(TaskSource):
    """A recipe's `[env]`, opened. `context` is the most tokens that an episode may have."""

    def __init__(self, env: Env, environment: Environment, chat: Chat, context: int, graders: RecipeGraders) -> None:
        self.env, self.environment, self.chat, self.context = env, environment, chat, context
        self._graders, self.has_check_reward = graders, env.check_reward is not None
        self._check = graders.open(env.check_reward, workers=1) if env.check_reward and not ranks.rank() else None
        self._scores = dict.fromkeys(("before", "after", "constant"), NO_SCORE)
        self._apart: Environment | None = None
        self._top_reward = functools.cache(self.top_reward)
        self._sampling = Sampling()

    def set_sampling(self, sampling: Sampling) -> None:
        self._sampling, self.environment.overlap = sampling, sampling.overlap

    def bind(self, trainer: Any) -> TaskBinding:
        binding = self._bind_environment(trainer)
        for name, value in self._sampling.model_dump(exclude_defaults=True).items():
            (binding.recorded if name == "overlap" else binding.bound)[f"sampling.{name}"] = value
        return binding

    @abc.abstractmethod
    def _bind_environment(self, trainer: Any) -> TaskBinding: ...

    def describe(self) -> dict[str, Any]:
        """The plan's `env`, as a dry run prints it."""
        counts = {name: getattr(self.environment, name) for name in ("training_tasks", "held_out_tasks")}
        check = {"check_reward": self.env.check_reward} if self.has_check_reward else {}
        return {"context": self.context, "rewards": self.environment.reward_names, **counts, **check}

    def weights(self, given: list[float] | None) -> list[float] | None:
        """One weight for each reward, from the recipe's `grpo.reward_weights`."""
        return given

    def opening(self) -> str:
        """The start of one training episode, as the model gets it."""
        episode = Episode(0, 0, 0, 0, 0 if self.environment.training_tasks else HELD_OUT_SEEDS)
        with suppress(_Asked):
            self.environment.play([episode], ChatPolicy(self.chat, _NoSampler(), 1, self.context))
        return str(self.chat.tokenizer.decode(episode.prompt_ids))

    @abc.abstractmethod
    def check(self, groups: int) -> None:
        """Refuse tasks that cannot be played, `groups` to a batch. Every rank calls it."""

    @abc.abstractmethod
    def audit(self, args: Any) -> tuple[Audit, str]:
        """A quick audit of the reward, and the name of what was audited."""

    @abc.abstractmethod
    def count_seen(self, played: Mapping[str, Sequence[Row]], run: Path | None) -> int:
        """How many held-out tasks are training tasks too, given the episodes of each score and the run, if any."""

    @abc.abstractmethod
    def _checked_by(self, grader: Grader, episodes: Sequence[Seen], state: Any) -> list[Score]: ...

    def check_scores(self, trainer: Any, episodes: Sequence[Seen]) -> list[Score]:
        return self._checked_by(self._check, episodes, trainer.state_for_graders()) if self._check and episodes else []

    @abc.abstractmethod
    def apart(self, run: Path) -> Environment:
        """The environment, in a form that can be played between steps without changing what training gets from it."""

    def top_reward(self, weights: Sequence[float]) -> float | None:
        """The reward of a right answer, if one can be written."""
        return None

    def reward_range(self, trainer: Any, seen: Sequence[Score], must_know_top: bool = False) -> list[float]:
        """On rank 0: the range of the reward. Graders are asked only where the rewards `seen` leave it open."""
        weights = weights_of(vars(trainer.args), len(self.environment.reward_names))
        levels = set(seen) - {None}
        is_open = len(levels) < 2 or len(weights) > 1 or must_know_top
        assumed = sum(max(weight, 0) for weight in weights[: -1 if self.env.has_server else None])
        return held_out.reward_range(seen, self._top_reward(tuple(weights)) if is_open else None, assumed)

    @abc.abstractmethod
    def hold_out_training_tasks(self) -> None:
        """Have `vouchrl eval` score the training tasks, since there are no held-out ones."""

    def start(self, trainer: Any, resumed: bool) -> None:
        folder = trainer.run_session.folder
        trainer.env_rollouts.schedule = ranks.on_main_rank(lambda: Schedule.after(folder, read_plan(folder)))
        if self._sampling.rest and not ranks.rank():
            log.warning("%s; held-out scores are unbiased", BIASED_BY_REST)
        self._scores |= ranks.on_main_rank(lambda: last_event(folder, "held_out").get("scores", {})) if resumed else {}
        if trainer.args.eval_steps and self.environment.held_out_tasks:
            try:
                self._apart = ranks.on_all_ranks(lambda: self.apart(folder))
            except InputError as error:
                log.warning("grpo.eval_steps is left out, since it could change the run: %s", error)
        if not is_sharded(trainer.args):  # sharded weights cannot generate until the loop has wrapped them
            self.before_first_step(trainer)

    def before_first_step(self, trainer: Any) -> None:
        run, step = trainer.run_session.folder, trainer.state.global_step
        if not self.environment.held_out_tasks:
            return
        if step:  # the watch measures a run that began from a checkpoint against that checkpoint's score
            if ranks.on_main_rank(lambda: step == origin(read_plan(run)).step and not own_curve(run)):
                with keeping_random_states():
                    self._add_point(trainer, evaluate_model(trainer, step))
        elif self._scores["before"] is NO_SCORE:
            log.info("scoring %d held-out tasks", self.environment.held_out_tasks)
            scored = {"constant": evaluate_constants(trainer), "before": evaluate_model(trainer)}
            self._keep(trainer, scored)
            figures = ranks.on_main_rank(lambda: self._figures(trainer))
            trainer.run_session.note("held_out", scores={name: figures[name] for name in scored})
            trainer.run_session.note("held_out_curve", **self._point(trainer, scored["before"]))

    def after_step(self, trainer: Any) -> None:
        args, state, session = trainer.args, trainer.state, trainer.run_session
        self.before_record(session.folder)
        every = args.eval_steps and math.ceil(args.eval_steps * (state.max_steps if args.eval_steps < 1 else 1))
        is_due = every and not state.global_step % every and args.eval_delay <= state.global_step < state.max_steps
        if is_due and self._apart is not None and not session.stopped_by:
            with keeping_random_states(), patched(trainer.env_rollouts, environment=self._apart):
                scored = retrying(lambda: evaluate_model(trainer, state.global_step), self.env.retries)
            if (point := self._add_point(trainer, scored))["mean"] is not None:
                log.info("held-out reward at step %d: %.3f", state.global_step, point["mean"])
                session.news["eval_reward"] = point["mean"]

    def _point(self, trainer: Any, scored: Scored) -> dict[str, Any]:
        return ranks.on_main_rank(lambda: held_out.point(scored.rows, self._range_with(trainer, [scored.rows])))

    def _range_with(self, trainer: Any, played: Iterable[Sequence[Row]]) -> list[float]:
        """On rank 0: the range of the reward, given some held-out episodes and training so far."""
        rewards = [row["reward"] for rows in played for row in rows]
        return self.reward_range(trainer, [*rewards, *trainer.run_session.reward_range])

    def _figures(self, trainer: Any) -> dict[str, Any]:
        """On rank 0: the scores, with intervals that suit all that is known of the reward's range."""
        played, names = held_out.kept_episodes(trainer.run_session.folder), self.environment.reward_names
        within = self._range_with(trainer, played.values())
        return self._scores | {
            name: self._scores[name] | held_out.summary(rows, names, within) for name, rows in played.items()
        }

    def _add_point(self, trainer: Any, scored: Scored) -> dict[str, Any]:
        trainer.run_session.note("held_out_curve", **(point := self._point(trainer, scored)))
        trainer.run_session.add_held_out(point)
        return point

    def before_record(self, run: Path) -> None:
        self._graders.move_prints(run / layout.graders_log(ranks.rank()))

    def results(self, trainer: Any) -> dict[str, Any]:
        if not self.environment.held_out_tasks:
            return {"eval": self._scores}
        session, step = trainer.run_session, trainer.state.global_step
        if not session.stopped_by:
            self._keep(trainer, {"after": (after := evaluate_model(trainer, step, warn=True))})
            self._add_point(trainer, after)

        def figures() -> dict[str, Any]:
            seen = self.count_seen(held_out.kept_episodes(session.folder), session.folder)
            return {name: held_out.with_overlap(score, seen) for name, score in self._figures(trainer).items()}

        return {"eval": ranks.on_main_rank(figures)}

    def _keep(self, trainer: Any, scored: dict[str, Scored]) -> None:
        """Write the episodes of these scores to the ledger."""

        def write() -> None:
            for name, (_, rows) in scored.items():
                if rows:
                    held_out.write_episodes(trainer.run_session.folder, name, rows)

        ranks.on_main_rank(write)
        self._scores |= {name: score.figures for name, score in scored.items()}
