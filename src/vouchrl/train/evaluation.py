"""Held-out reward, decoded greedily, and the best that a constant answer earns on the same tasks."""

import logging
import statistics
from typing import Any

from vouchrl.core.episode import Episode
from vouchrl.core.stats import mean_interval
from vouchrl.train import ranks
from vouchrl.train.checks import answers_of, dominant_answer
from vouchrl.train.env_trainer import EnvironmentTrainer
from vouchrl.train.policy import Generate, constant

Summary = dict[str, Any]

NO_SCORE: Summary = {"mean": None, "interval": None}

log = logging.getLogger(__name__)


def _held_out(trainer: EnvironmentTrainer, generate: Generate) -> list[Episode]:
    """Play each held-out task once, in batches no larger than training's, so that what trains also fits here.

    The ranks share the tasks out, and rank 0 alone gets the episodes.
    """
    count, size = trainer.environment.held_out_tasks, trainer.args.generation_batch_size
    own, played = size // ranks.size(), []
    trainer.brief_graders(logging=False)
    for first in range(0, count, size):
        tasks = range(first, min(first + size, count))[ranks.rank() * own :][:own]
        episodes = [Episode(0, task, 0, seed=task, task=task, held_out=True) for task in tasks]
        trainer.play(episodes, generate)
        played += episodes
    return sorted((episode for part in ranks.to_main(played) for episode in part), key=lambda episode: episode.seed)


def _summary(trainer: EnvironmentTrainer, episodes: list[Episode]) -> Summary:
    def mean(values: list[float | None]) -> float | None:
        numbers = [value for value in values if value is not None]
        return statistics.fmean(numbers) if numbers else None

    names = trainer.environment.reward_names
    rewards = [episode.reward(trainer.args.reward_weights) for episode in episodes]
    interval = mean_interval([reward for reward in rewards if reward is not None])
    return {
        "mean": mean(rewards),
        "interval": interval and list(interval),
        "episodes": len(episodes),
        "unscored": rewards.count(None),
        "rewards": {name: mean([episode.scores[name] for episode in episodes]) for name in names},
    }


def evaluate_model(trainer: EnvironmentTrainer, warn: bool = False) -> Summary:
    """`warn` is whether to say so if it gives every task the same answer."""
    was_training = trainer.model.training
    trainer.model.eval()
    try:
        episodes = _held_out(trainer, trainer.generator(greedy=True))
    finally:
        trainer.model.train(was_training)
    if (answer := dominant_answer(answers_of(episodes))) is not None and warn:
        log.warning("the policy has collapsed to one answer, %r, on the held-out tasks", answer[:80])
    return ranks.from_main({**_summary(trainer, episodes), "collapsed_to": answer})


def evaluate_constants(trainer: EnvironmentTrainer) -> Summary:
    """The best of the environment's constant answers, or `NO_SCORE` if it suggests none."""
    summaries = [
        {**_summary(trainer, _held_out(trainer, constant(trainer.chat, answer))), "answer": answer}
        for answer in trainer.environment.constant_answers()
    ]
    scored = (summary for summary in summaries if summary["mean"] is not None)
    return ranks.from_main(max(scored, key=lambda summary: summary["mean"], default=NO_SCORE))
