"""Tests that may be read after every step of a run of any length, without raising their rate of false alarms."""

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

FALSE_ALARMS = 0.01
"""The chance that one test ever fires in a run where its hypothesis holds."""

_PATIENCE = 20  # half of the stake goes on a change that begins within this many steps
_MOST = 20 / FALSE_ALARMS  # so that evidence fades soon after its cause has gone
_RANKED_AMONG = 512
_LOOKING_BACK = 200


@dataclass
class Evidence:
    """A test martingale for a change at an unknown step.

    Each step adds a stake to every bet, and all stakes sum to 1. A bet's factors have a mean of at most 1 under the
    hypothesis, so by Ville's inequality the total ever reaches `1 / FALSE_ALARMS` with a chance of at most that rate.
    """

    steps: int = 0
    bets: list[float] = field(default_factory=lambda: [0.0] * 3)

    def add_step(self, observations: Sequence[Sequence[float]]) -> None:
        """Each observation has a factor for each of the three bets."""
        stake = _PATIENCE / ((self.steps + _PATIENCE) * (self.steps + _PATIENCE + 1)) / len(self.bets)
        self.steps, self.bets = self.steps + 1, [bet + stake for bet in self.bets]
        for factors in observations:
            self.bets = [min(bet * factor, _MOST) for bet, factor in zip(self.bets, factors, strict=True)]

    @property
    def is_enough(self) -> bool:
        return sum(self.bets) >= 1 / FALSE_ALARMS


def rate_factors(is_hit: bool, rate: float) -> list[float]:
    """The factors of one trial, under the hypothesis that its chance of a hit is at most `rate`."""
    return [other / rate if is_hit else (1 - other) / (1 - rate) for other in (0.08, 0.25, 0.7)]


@dataclass
class Rise:
    """Whether the groups' means of a quantity have risen. It bets on each new mean's rank among the earlier ones."""

    evidence: Evidence = field(default_factory=Evidence)
    recent: list[float] = field(default_factory=list)

    def add_step(self, values: Sequence[float], luck: random.Random) -> None:
        observations = []
        for value in values:
            self.recent = [*self.recent[1 - _RANKED_AMONG :], value := round(value, 6)]
            above = sum(one > value for one in self.recent) + (1 - luck.random()) * self.recent.count(value)
            observations.append([power * (above / len(self.recent)) ** (power - 1) for power in (0.3, 0.55, 0.8)])
        self.evidence.add_step(observations)


def windows(means: Sequence[float]) -> tuple[slice, slice]:
    """The steps before the likeliest start of a rise in `means`, and the latest steps since. It needs two steps."""
    first, end = max(len(means) - _LOOKING_BACK, 0), len(means)
    average, excess, merits = statistics.fmean(means[first:]), 0.0, {}
    for split in range(first + 1, end):
        excess += means[split - 1] - average
        merits[split] = -excess / math.sqrt((split - first) * (end - split))
    split = max(merits, key=merits.__getitem__)
    return slice(max(split - 30, first), split), slice(max(split, end - 10), end)


def change(means: Sequence[float], between: tuple[slice, slice]) -> float:
    return statistics.fmean(means[between[1]]) - statistics.fmean(means[between[0]])


def has_fallen(means: Sequence[float], between: tuple[slice, slice]) -> bool:
    """Whether the later steps are lower by four standard errors."""
    parts = [means[part] for part in between]
    if min(map(len, parts)) < 3:
        return False
    return change(means, between) < -4 * math.sqrt(sum(statistics.variance(part) / len(part) for part in parts))


def fisher(hits: int, trials: int, other_hits: int, other_trials: int) -> float:
    """The chance that the first sample has at least `hits`, if both samples come from one source."""
    every, hit = trials + other_trials, hits + other_hits
    ways = sum(math.comb(hit, own) * math.comb(every - hit, trials - own) for own in range(hits, trials + 1))
    return ways / math.comb(every, trials)
