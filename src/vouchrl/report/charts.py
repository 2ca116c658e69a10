"""The geometry of a line chart, for the page's template to draw as SVG."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

WIDTH, HEIGHT = 520, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 24, 10, 26
_MOST_POINTS = 400


@dataclass(frozen=True)
class Series:
    run: int
    """The index of the run that this series belongs to, which sets its colour."""
    points: Sequence[tuple[float, float]]
    style: str = "line"
    """`line`, `baseline` (dashed) or `marks`."""


def _ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """Round values that span `low` to `high`."""
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-9):
        high = low + max(abs(low), 1.0)
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6)
    gap = max(gap, 1) if whole else gap
    return [gap * number for number in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _thinned(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    size = math.ceil(len(points) / _MOST_POINTS)
    parts = [points[first : first + size] for first in range(0, len(points), size)]
    return [(statistics.fmean(x for x, _ in part), statistics.fmean(y for _, y in part)) for part in parts]


@dataclass(frozen=True)
class Axis:
    name: str = "step"
    label: Callable[[float], str] = "{:g}".format
    covering: Sequence[float] = (0, 1)


def chart(
    title: str,
    note: str,
    series: Sequence[Series],
    covering: Sequence[float] = (0,),
    by: Axis | None = None,
    alarms: Sequence[tuple[int, int]] = (),
) -> dict[str, Any]:
    """Lay out a chart. The vertical axis always includes the values in `covering`, and `by` is the horizontal axis.

    `alarms` has the run and the step of each alarm, which is drawn as an upright line.
    """
    by = by or Axis()
    drawn = [(one, _thinned(one.points)) for one in series if one.points]
    heights = [*covering, *(y for _, points in drawn for _, y in points)]
    places = [*by.covering, *(x for _, points in drawn for x, _ in points)]
    across = _ticks(min(places), max(places), whole=True)
    up = _ticks(min(heights), max(heights))

    def place(x: float, y: float) -> tuple[float, float]:
        right = _LEFT + (x - across[0]) / (across[-1] - across[0]) * (WIDTH - _LEFT - _RIGHT)
        down = HEIGHT - _BOTTOM - (y - up[0]) / (up[-1] - up[0]) * (HEIGHT - _TOP - _BOTTOM)
        return round(right, 1), round(down, 1)

    return {
        "title": title,
        "note": note,
        "by": by.name,
        "size": (WIDTH, HEIGHT),
        "edges": (_LEFT, WIDTH - _RIGHT),
        "across": [(place(x, 0)[0], by.label(x)) for x in across],
        "up": [(place(0, y)[1], f"{y:g}") for y in up],
        "alarms": [(run, place(step, 0)[0]) for run, step in alarms],
        "series": [
            {"run": one.run, "style": one.style if len(points) > 1 else "marks", "points": [place(*p) for p in points]}
            for one, points in drawn
        ],
    }
