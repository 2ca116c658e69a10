"""Held-out reward, decoded greedily, and the best that a constant answer earns on the same tasks."""

import logging
import statistics
from typing import Any

from vouchrl.core.episode import Episode
from vouchrl.core.stats import mean_interval
from vouchrl.train import ranks
from vouchrl.train.loss.checks import answers_of, dominant_answer
from vouchrl.train.rollouts.recorded import FixedReplies
from vouchrl.train.samplers.protocol import Sampler

Summary = dict[str, Any]

NO_SCORE: Summary = {"mean": None, "interval": None}

log = logging.getLogger(__name__)


def _held_out(trainer: Any, sampler: Sampler) -> list[Episode]:
    """Play each held-out task once, in batches no larger than training's, so that what trains also fits here.

    The ranks share the tasks out, and rank 0 alone gets the episodes.
    """
    count, size = trainer.env_rollouts.environment.held_out_tasks, trainer.args.generation_batch_size
    own, played = size // ranks.size(), []
    trainer.env_rollouts.environment.set_trainer_state(trainer.state_for_graders(), {})
    for first in range(0, count, size):
        tasks = range(first, min(first + size, count))[ranks.rank() * own :][:own]
        episodes = [Episode(0, task, 0, seed=task, task=task, held_out=True) for task in tasks]
        trainer.env_rollouts.play(episodes, sampler)
        played += episodes
    return sorted((episode for part in ranks.gather(played) for episode in part), key=lambda episode: episode.seed)


def _summary(trainer: Any, episodes: list[Episode]) -> Summary:
    def mean(values: list[float | None]) -> float | None:
        numbers = [value for value in values if value is not None]
        return statistics.fmean(numbers) if numbers else None

    names = trainer.env_rollouts.environment.reward_names
    rewards = [episode.reward(trainer.args.reward_weights) for episode in episodes]
    interval = mean_interval([reward for reward in rewards if reward is not None])
    return {
        "mean": mean(rewards),
        "interval": interval and list(interval),
        "episodes": len(episodes),
        "unscored": rewards.count(None),
        "rewards": {name: mean([episode.scores[name] for episode in episodes]) for name in names},
    }


def evaluate_model(trainer: Any, warn: bool = False) -> Summary:
    """Score the model as it is now. With `warn`, log a warning if it gives nearly every task the same answer."""
    was_training = trainer.model.training
    trainer.model.eval()
    try:
        episodes = _held_out(trainer, trainer.new_sampler(greedy=True))
    finally:
        trainer.model.train(was_training)
    if (answer := dominant_answer(answers_of(episodes))) is not None and warn:
        log.warning("the policy has collapsed to one answer, %r, on the held-out tasks", answer[:80])
    return ranks.broadcast({**_summary(trainer, episodes), "collapsed_to": answer})


def evaluate_constants(trainer: Any) -> Summary:
    """The best of the environment's constant answers, or `NO_SCORE` if it suggests none."""
    chat, summaries = trainer.env_rollouts.chat, []
    for answer in trainer.env_rollouts.environment.constant_answers():
        sampler = FixedReplies({}, chat.tokenizer.encode(answer, add_special_tokens=False) + chat.stop_ids[:1])
        summaries.append({**_summary(trainer, _held_out(trainer, sampler)), "answer": answer})
    scored = (summary for summary in summaries if summary["mean"] is not None)
    return ranks.broadcast(max(scored, key=lambda summary: summary["mean"], default=NO_SCORE))
