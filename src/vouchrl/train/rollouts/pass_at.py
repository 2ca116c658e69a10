"""pass@k: the chance that at least one of k sampled replies solves a held-out task."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from vouchrl.core.episode import Episode, Score
from vouchrl.core.seeds import derive_seed
from vouchrl.train import ranks

_ALL_UP_TO = 16


def sampled_rewards(trainer: Any, samples: int) -> list[list[Score]]:
    """For each held-out task, the rewards of `samples` replies that are drawn as training draws them."""
    rollouts, args, size = trainer.env_rollouts, trainer.args, trainer.args.generation_batch_size
    places = [(task, sample) for task in range(rollouts.environment.held_out_tasks) for sample in range(samples)]
    trainer.model.eval()
    own, sampler, played = size // ranks.size(), trainer.new_sampler(), []
    for first in range(0, len(places), size):
        episodes = [
            Episode(0, task, sample, derive_seed(args.seed, "pass", task, sample), task, held_out=True)
            for task, sample in places[first : first + size][ranks.rank() * own :][:own]
        ]
        rollouts.play(episodes, sampler)
        played += [(episode.group, episode.reward(args.reward_weights)) for episode in episodes]
    by_task = defaultdict(list)
    for task, reward in ranks.concatenated(played):
        by_task[task].append(reward)
    return list(by_task.values())


def pass_at(rewards: Sequence[Sequence[Score]], solved_at: float) -> dict[str, float]:
    """The unbiased estimate: of all the ways to choose k of a task's samples, the share with one that solves it."""
    samples = len(rewards[0])
    failures = [sum(reward is None or reward < solved_at - 1e-6 for reward in own) for own in rewards]
    sizes = [k for k in range(1, samples + 1) if k <= _ALL_UP_TO or k.bit_count() == 1 or k == samples]
    return {str(k): statistics.fmean(1 - math.comb(own, k) / math.comb(samples, k) for own in failures) for k in sizes}
