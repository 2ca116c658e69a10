"""TRL's advantages from scores, without torch.

TRL works in float32 and divides by a spread that may be tiny, so each figure comes with a bound on its rounding.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vouchrl.core.episode import Score, weighted_reward

Bounded = tuple[float, float]
"""A value, and how far float32 could be from it."""

_ROUNDING = 8 * 2.0**-24  # of the largest term, over a sum and a mean
_FLOOR = 1e-4  # what TRL adds to a spread


def weights_of(settings: Mapping[str, Any], count: int) -> list[float]:
    return list(settings["reward_weights"] or [1.0] * count)


def term_weights(plan: Mapping[str, Any]) -> dict[str, float]:
    names = plan["env"]["rewards"]
    return dict(zip(names, weights_of(plan["grpo"], len(names)), strict=True))


def weighted(terms: Sequence[Bounded | None], weights: Sequence[float]) -> Bounded | None:
    """The weighted sum of the terms that apply, or None if none does."""
    if (total := weighted_reward((term and term[0] for term in terms), weights)) is None:
        return None
    pairs = [(term, weight) for term, weight in zip(terms, weights, strict=True) if term is not None]
    return total, math.fsum(abs(weight) * (error + _ROUNDING * abs(value)) for (value, error), weight in pairs)


def is_tied(rewards: Iterable[Score]) -> bool:
    """Whether the rewards that apply are equal, to within float32's rounding of a weighted sum."""
    known = [reward for reward in rewards if reward is not None] or [0.0]
    return math.isclose(min(known), max(known), rel_tol=2.0**-23, abs_tol=1e-12)


def exact(scores: Sequence[Score]) -> list[Bounded | None]:
    return [None if score is None else (score, _ROUNDING * abs(score)) for score in scores]


def advantages(scores: Sequence[Sequence[Score]], settings: Mapping[str, Any]) -> list[Bounded]:
    """For one generation batch. `scores` has each episode's, in order; `settings` are those of `trl.GRPOConfig`."""
    size, weights = settings["num_generations"], weights_of(settings, len(scores[0]))
    if settings["multi_objective_aggregation"] == "normalize_then_sum":
        columns = [_centred(exact(column), size, size) for column in zip(*scores, strict=True)]
        # An episode whose terms all lack a spread still counts, as zero, unless no grader applied to it.
        rewards = [
            weighted(terms, weights) or (None if all(score is None for score in own) else (0.0, 0.0))
            for own, terms in zip(scores, zip(*columns, strict=True), strict=True)
        ]
        result = _centred(rewards, len(scores), len(scores))
    else:
        spread_over = {"group": size, "batch": len(scores), "none": None}[settings["scale_rewards"]]
        result = _centred([weighted(exact(own), weights) for own in scores], size, spread_over)
    return [advantage or (0.0, 0.0) for advantage in result]


def _centred(values: list[Bounded | None], mean_over: int, spread_over: int | None) -> list[Bounded | None]:
    """Subtract the mean of each block of `mean_over` values, and divide by the spread of each of `spread_over`."""
    means = [_moments(values[first : first + mean_over]) for first in range(0, len(values), mean_over)]
    width = spread_over or mean_over
    spreads = [_moments(values[first : first + width]) for first in range(0, len(values), width)]
    result: list[Bounded | None] = []
    for place, value in enumerate(values):
        mean, (_, spread, error) = means[place // mean_over][0], spreads[place // width]
        if value is None or (spread_over and spread is None):
            result.append(None)
        elif spread_over and spread is not None:
            scaled = (value[0] - mean) / (spread + _FLOOR)
            result.append((scaled, 2 * error * (1 + abs(scaled)) / (max(spread - 2 * error, 0) + _FLOOR)))
        else:
            result.append((value[0] - mean, 2 * error))
    return result


def _moments(values: list[Bounded | None]) -> tuple[float, float | None, float]:
    """The mean, the sample's standard deviation and the largest error, of the values that apply."""
    known = [value for value in values if value is not None]
    mean = math.fsum(value for value, _ in known) / max(len(known), 1)
    squares = math.fsum((value - mean) ** 2 for value, _ in known)
    spread = math.sqrt(squares / (len(known) - 1)) if len(known) > 1 else None
    return mean, spread, max((error for _, error in known), default=0.0)
