"""Making a batch's episodes, and playing them on an `Environment`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vouchrl.core.curriculum import Curriculum
from vouchrl.core.episode import Environment, Episode
from vouchrl.core.seeds import derive_seed
from vouchrl.grading.scores import checked_scores
from vouchrl.runs.advantages import weights_of
from vouchrl.runs.schedule import Schedule, Tasks, without_signal
from vouchrl.train import ranks
from vouchrl.train.loss.checks import check_episode
from vouchrl.train.rollouts.chat import Chat
from vouchrl.train.rollouts.policy import ChatPolicy
from vouchrl.train.samplers.lockstep import Lockstep
from vouchrl.train.samplers.protocol import Sampler

log = logging.getLogger(__name__)


def new_episodes(seed: int, batch: int, count: int, group_size: int) -> list[Episode]:
    """This rank's `count` episodes of a batch. Each one's seed follows from `seed` and its place in the batch."""
    first = ranks.rank() * count
    places = [divmod(row, group_size) for row in range(first, first + count)]
    return [Episode(batch, group, sample, derive_seed(seed, batch, group, sample)) for group, sample in places]


@dataclass
class Rollouts:
    """Plays episodes on `environment`. Every rank must call each method, with its own episodes or with none."""

    environment: Environment
    chat: Chat
    turn_tokens: int
    context: int
    seed: int
    curriculum: Curriculum | None
    schedule: Schedule = field(init=False)
    rounds: list[list[Episode]] = field(default_factory=lambda: [[]])
    """This rank's episodes in each round of the newest batch. Only the first round is a fair sample of its tasks."""

    def __post_init__(self) -> None:
        self.schedule = Schedule(self.seed, self.environment.training_tasks)

    def play(self, episodes: Sequence[Episode], sampler: Sampler) -> None:
        def play(sampler: Sampler) -> None:
            if episodes:
                self.environment.play(episodes, ChatPolicy(self.chat, sampler, self.turn_tokens, self.context))

        lockstep = Lockstep(sampler, self.chat.stop_ids[0])
        ranks.on_all_ranks(lambda: lockstep.run(play) if sampler.is_collective and ranks.size() > 1 else play(sampler))

    def play_batch(self, first: list[Episode], due: Sequence[int], sampler: Sampler, args: Any) -> list[Episode]:
        """Play and score a training batch, and return the episodes to train on: `first`, or those that replace them.

        `due` has each episode's task in the data's order. Where each seed is a task, it is not used.
        """
        count, batch = args.generation_batch_size // args.num_generations, first[0].batch
        tasks = self.schedule.first_round(batch, ranks.concatenated(list(due))[:: args.num_generations])
        self.rounds, latest, seed = [], list(first), derive_seed(self.seed, "train")
        while tasks:
            self.rounds.append(own := [episode for episode in latest if episode.group in tasks])
            self._play_round(own, tasks, sampler)
            tasks = self.schedule.next_round(tasks, self._tied(own, args))
            for place, old in enumerate(latest):
                if (group := old.group + count) in tasks:
                    latest[place] = Episode(batch, group, old.sample, derive_seed(seed, batch, group, old.sample))
        first[0].columns = {}  # the environment has the rows, so the ledger needs no columns
        if self.curriculum is not None:
            self._advance(self.curriculum, first)
        return latest

    def _play_round(self, episodes: Sequence[Episode], tasks: Tasks, sampler: Sampler) -> None:
        for episode in episodes:
            episode.task, episode.scenario = tasks[episode.group], self.curriculum.current if self.curriculum else None
        self.play(episodes, sampler)
        self.environment.settle_groups(episodes, ranks.all_gather)
        ranks.on_all_ranks(lambda: self._check(episodes))

    def _tied(self, episodes: Sequence[Episode], args: Any) -> set[int]:
        if not (self.schedule.refill or self.schedule.rest):
            return set()
        names, scores = self.environment.reward_names, ranks.concatenated([(e.group, e.scores) for e in episodes])
        return without_signal(scores, dict(zip(names, weights_of(vars(args), len(names)), strict=True)), vars(args))

    def _check(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            check_episode(episode)
        for name in self.environment.reward_names:
            checked_scores(name, [episode.scores[name] for episode in episodes], len(episodes))

    def _advance(self, curriculum: Curriculum, episodes: Sequence[Episode]) -> None:
        played, name = curriculum.current, self.environment.reward_names[0]
        for total in ranks.concatenated([episode.scores[name] for episode in episodes]):
            if total is not None:
                curriculum.add(played, total)
        if curriculum.current != played and ranks.rank() == 0:
            log.info("the curriculum moves on to %s", curriculum.current)
