"""The charts of each kind of record."""

import math
import statistics
from typing import Any

from vouchrl.core.text import size_text
from vouchrl.report.charts import Axis, Series, chart
from vouchrl.report.summary import Summary

Chart = dict[str, Any]

_RECENT = 50


def charts_of(summaries: list[Summary]) -> list[Chart]:
    return [*_of_runs(summaries), *_of_probes(summaries), *_of_lineages(summaries)]


def _held_out(run: int, means: dict[str, float | None], last: int) -> list[Series]:
    ends = {"before": 0, "after": last}
    marks = [(step, mean) for name, step in ends.items() if (mean := means.get(name)) is not None]
    constant = [(step, mean) for step in ends.values() if (mean := means.get("constant")) is not None]
    return [Series(run, marks, "marks"), Series(run, constant, "baseline")]


def _of_runs(summaries: list[Summary]) -> list[Chart]:
    def lines(name: str) -> list[Series]:
        return [Series(run, getattr(summary, name)) for run, summary in enumerate(summaries)]

    if not any(summary.length for summary in summaries):
        return []
    rewards = lines("reward")
    for run, summary in enumerate(summaries):
        rewards += _held_out(run, {name: score["mean"] for name, score in summary.scores.items()}, summary.step)
    dots = "held out" if all(summary.scored_on == "Held out" for summary in summaries) else "greedy scores"
    return [
        chart("Reward", f"Line: training. Dots: {dots}. Dashes: best constant answer.", rewards),
        chart("Groups with signal", "The share of groups whose rewards differ.", lines("signal"), (0, 1)),
        chart("Completion length", "Sampled tokens in an episode, on average.", lines("length")),
        chart("Faults", "Failures of a server or grader. None is trained on.", lines("faults"), (0, 5)),
    ]


def _of_probes(summaries: list[Summary]) -> list[Chart]:
    series = [
        Series(run, [(round(math.log2(point["bytes"]), 2), point["busbw_GBps"]) for point in headline["curve"]])
        for run, summary in enumerate(summaries)
        if summary.kind == "probe" and (headline := summary.result.get("headline"))
    ]
    by_size = Axis("message size", lambda power: size_text(2**power), ())
    return [chart("Bus bandwidth", "GB/s; of repeats, the median.", series, by=by_size)] if series else []


def _of_lineages(summaries: list[Summary]) -> list[Chart]:
    errors, successes = [], []
    for run, summary in enumerate(summaries):
        if steps := summary.generations:
            errors.append(Series(run, [(step["generation"], step["weight_error"]) for step in steps]))
            errors.append(Series(run, [(end, summary.result["atol"]) for end in (0, len(steps))], "baseline"))
            successes += _held_out(run, summary.result["success"], len(steps))
            won = [step["earned"] > 0 for step in steps] if summary.result["mode"] != "audit" else []
            recent = range(min(_RECENT, len(won)) or 1, len(won) + 1)
            successes.append(Series(run, [(end, statistics.fmean(won[max(end - _RECENT, 0) : end])) for end in recent]))
    note = f"Dots: held out. Dashes: best constant action. Line: its last {_RECENT} own actions."
    by = Axis("generation")
    if not errors:
        return []
    return [
        chart("Error", "The largest difference from PyTorch's weights. Dashes: the least tolerance.", errors, by=by),
        chart("Success", note, successes, (0, 1), by),
    ]
