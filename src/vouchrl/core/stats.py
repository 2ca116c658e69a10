"""Means and their 95% intervals."""

import math
import statistics
from collections.abc import Sequence

_Z = statistics.NormalDist().inv_cdf(0.975)


def wilson(successes: float, trials: int) -> tuple[float, float]:
    """Wilson's score interval for a proportion."""
    centre = (successes + _Z**2 / 2) / (trials + _Z**2)
    spread = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4) / (trials + _Z**2)
    return (0.0 if successes == 0 else centre - spread, 1.0 if successes == trials else centre + spread)


def _student(degrees: int) -> float:
    """The 97.5th percentile of Student's t: exact up to two degrees of freedom, then within 1% by its expansion."""
    if degrees == 1:
        return math.tan(0.475 * math.pi)
    if degrees == 2:
        return 0.95 * math.sqrt(2 / (1 - 0.95**2))
    terms = [
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    ]
    return _Z + sum(term / degrees**power for power, term in enumerate(terms, 1))


def mean_interval(values: Sequence[float], within: Sequence[float] | None = None) -> tuple[float, float] | None:
    """Return a 95% interval for the mean: Wilson's if every value is at an end of its range, and otherwise Student's.

    `within` is the lowest and the highest value that could have come up. Student's interval is then kept inside it, and
    widened to allow for either end having been missed by chance. Without it, the ends are taken to be 0 and 1.
    Returns None if there are too few values.
    """
    low, high = within or (0.0, 1.0)
    levels = [round((value - low) / (high - low), 9) for value in values]  # a sum of fractions may fall just short
    if levels and set(levels) <= {0, 1}:
        first, last = wilson(sum(levels), len(levels))
        return low + first * (high - low), low + last * (high - low)
    if len(values) < 2:
        return None
    mean = statistics.fmean(values)
    spread = _student(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    if within is None:
        return mean - spread, mean + spread
    missed = wilson(0, len(values))[1]
    return max(mean - max(spread, missed * (mean - low)), low), min(mean + max(spread, missed * (high - mean)), high)
