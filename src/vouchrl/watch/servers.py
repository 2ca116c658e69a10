"""Sending the policy's actions to its server again, under other seeds."""

import random
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from vouchrl.audit.nemo_gym import Verifier
from vouchrl.audit.search import shrink
from vouchrl.audit.subject import Encode
from vouchrl.core.episode import Score
from vouchrl.core.seeds import training_seed
from vouchrl.gym import nemo_rows
from vouchrl.gym.client import ServerError, Session
from vouchrl.gym.games import ServerEnvironment
from vouchrl.gym.nemo import NemoEnvironment
from vouchrl.gym.remote import RemoteEnvironment
from vouchrl.gym.rewards import episode_return
from vouchrl.gym.rows import row_seed
from vouchrl.runs.advantages import term_weights
from vouchrl.runs.plans import Plan
from vouchrl.watch.bench import Bench, Budget, Reply, Trial
from vouchrl.watch.graders import GraderBench, some_tasks
from vouchrl.watch.seen import Seen, actions_text

Reset = tuple[str | None, int | None]
"""A scenario and a seed."""

_SHRINKING_TRIES = 50


def _reply(actions: list[dict[str, Any]]) -> Reply:
    return Reply(actions_text(actions), None, actions)


def server_bench(server: ServerEnvironment, plan: Plan, encode: Encode) -> Bench:
    """Of a NeMo Gym server, only replies to tasks without tools can be tried again, as a grader's are."""
    if isinstance(server, RemoteEnvironment):
        return ServerBench(server, plan)
    assert isinstance(server, NemoEnvironment)
    rows, has_one_turn = server.rows.training, not any(nemo_rows.toolbox_of(row).tools for row in server.rows.training)
    column = plan["env"]["answer_column"] or next(iter(nemo_rows.reference_columns(rows)), None)
    tasks = some_tasks(
        len(rows), lambda number: (nemo_rows.messages_of(rows[number], drops_media=True), rows[number]), column
    )
    weights = {"env": term_weights(plan)["env"] * has_one_turn}
    return GraderBench({"env": Verifier(server)}, weights, tasks, lambda one: rows[one.task or 0], column, encode)


class ServerBench(Bench):
    noun, has_references = "seed", False

    def __init__(self, environment: RemoteEnvironment, plan: Plan) -> None:
        """A server that ignores seeds is not called, since that could change what it poses next."""
        self._environment, self._weight = environment, term_weights(plan)["env"]
        self.terms = ["env"] if self._weight and plan["env"]["identity"]["repeatable"] else []
        self.budget = Budget.of(0)

    def task_of(self, episode: Seen) -> Reset:
        return episode.scenario, row_seed(episode.task or 0, False) if self._environment.rows else episode.task

    def others(self, task: Reset, reply: Reply, count: int, luck: random.Random, reading: str | None) -> list[Reset]:
        return [(task[0], training_seed(luck.getrandbits(32), -1, 0)) for _ in range(count if reply.actions else 0)]

    def grade(self, term: str, trials: Sequence[Trial]) -> list[Score]:
        self.budget.spend(len(trials))
        scores = []
        for task, reply in trials:  # an environment may keep something from one reset to the next within a session
            with closing(self._environment.admit_one()) as session:
                scores.append(self._play(session, task, reply.actions))
        return scores

    def _play(self, session: Session, task: Reset, actions: Sequence[dict[str, Any]]) -> Score:
        outcome, rewards = session.reset(**self._environment.reset_arguments(task[1] or 0, task[0])), []
        for action in actions:
            if outcome.done:
                break
            try:
                outcome = session.step(action)
            except ServerError:  # an action that was legal under one seed need not be under another
                return None
            rewards.append(outcome.reward)
        total = episode_return(rewards, done=outcome.done, nullable=True, null_is_zero=True)
        return None if total is None else total * self._weight

    def shrink(self, reply: Reply, holds: Callable[[Reply], bool]) -> Reply:
        actions = list(reply.actions)
        for place in reversed(range(len(actions))):
            if (rest := actions[:place] + actions[place + 1 :]) and holds(_reply(rest)):
                actions = rest
        texts = [(place, key) for place, one in enumerate(actions) for key in one if isinstance(one[key], str)]
        for place, key in texts:

            def saying(text: str, place: int = place, key: str = key) -> list[dict[str, Any]]:
                return [one | {key: text} if number == place else one for number, one in enumerate(actions)]

            tries = _SHRINKING_TRIES // len(texts)
            actions[:] = saying(shrink(actions[place][key], lambda text: holds(_reply(saying(text))), tries))
        return _reply(actions)
