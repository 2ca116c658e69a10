"""Making a batch's episodes, and playing them on an `Environment`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from vouchrl.core.curriculum import Curriculum
from vouchrl.core.episode import Environment, Episode
from vouchrl.core.seeds import derive_seed, training_seed
from vouchrl.grading.scores import checked_scores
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

    def play(self, episodes: Sequence[Episode], sampler: Sampler) -> None:
        def play(sampler: Sampler) -> None:
            if episodes:
                self.environment.play(episodes, ChatPolicy(self.chat, sampler, self.turn_tokens, self.context))

        lockstep = Lockstep(sampler, self.chat.stop_ids[0])
        ranks.on_all_ranks(lambda: lockstep.run(play) if sampler.is_collective and ranks.size() > 1 else play(sampler))

    def play_batch(self, episodes: Sequence[Episode], tasks: Sequence[int], sampler: Sampler) -> None:
        """Play and score a training batch. Where each seed is a task, `tasks` is not used."""
        for episode, task in zip(episodes, tasks, strict=True):
            is_endless = self.environment.training_tasks is None
            episode.task = training_seed(self.seed, episode.batch, episode.group) if is_endless else task
            episode.scenario = self.curriculum.current if self.curriculum else None
        self.play(episodes, sampler)
        self.environment.settle_groups(episodes, ranks.all_gather)
        ranks.on_all_ranks(lambda: self._check(episodes))
        episodes[0].columns = {}  # the environment has the rows, so the ledger needs no columns
        if self.curriculum is not None:
            self._advance(self.curriculum, episodes)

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
