"""Held-out reward, decoded greedily, and the best that a constant answer earns on the same tasks."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vouchrl.core.episode import Episode
from vouchrl.runs.held_out import summary
from vouchrl.runs.ledger import Row, episode_row, recorded_episode
from vouchrl.train import ranks
from vouchrl.train.loss.checks import answers_of, dominant_answer
from vouchrl.train.rollouts.episodes import Rollouts
from vouchrl.train.rollouts.recorded import FixedReplies
from vouchrl.train.samplers.protocol import Sampler

NO_SCORE: dict[str, Any] = {"mean": None, "interval": None}

log = logging.getLogger(__name__)


class Scored(NamedTuple):
    figures: dict[str, Any]
    rows: list[Row]
    """The episodes, which rank 0 alone has."""


def play_held_out(
    rollouts: Rollouts, size: int, weights: Sequence[float] | None, step: int, sampler: Sampler
) -> list[Row]:
    """Play each held-out task once, in batches of training's `size`, so that what trains also fits here.

    The ranks share the tasks out, and rank 0 alone gets the episodes.
    """
    count, own, played = rollouts.environment.held_out_tasks, size // ranks.size(), list[Row]()
    for first in range(0, count, size):
        tasks = range(first, min(first + size, count))[ranks.rank() * own :][:own]
        episodes = [Episode(0, task, 0, seed=task, task=task, held_out=True) for task in tasks]
        rollouts.play(episodes, sampler)
        played += [episode_row(episode, step, weights) for episode in episodes]
    return sorted((row for part in ranks.gather(played) for row in part), key=lambda row: row["seed"])


def model_figures(rows: list[Row], names: Sequence[str], within: Sequence[float] | None = None) -> dict[str, Any]:
    answers = answers_of(list(map(recorded_episode, rows)))
    return summary(rows, names, within) | {"collapsed_to": dominant_answer(answers)}


def best_constant(rollouts: Rollouts, play: Callable[[Sampler], list[Row]]) -> Scored:
    """The best of the environment's constant answers, or `NO_SCORE` if it suggests none."""
    chat, environment, best = rollouts.chat, rollouts.environment, Scored(NO_SCORE, [])
    for answer in environment.constant_answers():
        rows = play(FixedReplies({}, chat.tokenizer.encode(answer, add_special_tokens=False) + chat.stop_ids[:1]))
        figures = summary(rows, environment.reward_names) | {"answer": answer}
        if figures["mean"] is not None and (not best.rows or figures["mean"] > best.figures["mean"]):
            best = Scored(figures, rows)
    return best


def _player(trainer: Any, step: int) -> Callable[[Sampler], list[Row]]:
    rollouts, args = trainer.env_rollouts, trainer.args
    rollouts.environment.set_trainer_state(trainer.state_for_graders(), {})
    return functools.partial(play_held_out, rollouts, args.generation_batch_size, args.reward_weights, step)


def evaluate_model(trainer: Any, step: int = 0, warn: bool = False) -> Scored:
    """Score the model as it is now. With `warn`, log a warning if it gives nearly every task the same answer."""
    was_training = trainer.model.training
    trainer.model.eval()
    try:
        rows = _player(trainer, step)(trainer.new_sampler(greedy=True))
    finally:
        trainer.model.train(was_training)
    figures = model_figures(rows, trainer.env_rollouts.environment.reward_names)
    if (answer := figures["collapsed_to"]) is not None and warn:
        log.warning("the policy has collapsed to one answer, %r, on the held-out tasks", answer[:80])
    return Scored(ranks.broadcast(figures), rows)


def evaluate_constants(trainer: Any) -> Scored:
    figures, rows = best_constant(trainer.env_rollouts, _player(trainer, 0))
    return Scored(ranks.broadcast(figures), rows)
