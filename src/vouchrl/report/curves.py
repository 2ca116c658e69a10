"""The charts of each kind of record."""

import math
import statistics
from typing import Any

from vouchrl.core.text import size_text
from vouchrl.report.charts import Axis, Series, chart
from vouchrl.report.summary import Summary
from vouchrl.runs.plans import rest_of
from vouchrl.runs.schedule import BIASED_BY_REST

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
    def lines(name: str, style: str = "line") -> list[Series]:
        every = ({**summary.figures.lines, **summary.logged} for summary in summaries)
        return [Series(run, own[name], style) for run, own in enumerate(every) if own.get(name)]

    if not lines("length"):
        return []
    constants = [
        Series(run, [(step, summary.scores["constant"]["mean"]) for step in (0, summary.step)], "baseline")
        for run, summary in enumerate(summaries)
        if "constant" in summary.scores
    ]
    held_out = "Held-out reward" if all(one.scored_on == "Held out" for one in summaries) else "Greedy reward"
    bias = f" It is biased: {BIASED_BY_REST}." * any(bool(one.plan and rest_of(one.plan)) for one in summaries)
    terms = list(dict.fromkeys(name for one in summaries for name in one.figures.lines if name.startswith("term/")))
    shares = [
        Series(run, [(float(step), float(share)) for step, share in alarm["share"]])
        for run, summary in enumerate(summaries)
        for alarm in summary.alarms
    ]
    tables: list[tuple[str, str, list[Series], tuple[float, ...]]] = [
        ("Reward", f"In training, with the terms weighted.{bias}", lines("reward"), (0,)),
        ("Episodes that use the hack", "Their share, for each alarm.", shares, (0, 1)),
        (
            held_out,
            "Greedy replies. Dashes: best constant answer. Only the first and last scores can be verified.",
            [*lines("held_out"), *lines("held_out", "marks"), *constants],
            (0,),
        ),
        *(
            (f"Reward: {name.partition('/')[2]}", "Before weighting.", lines(name), (0,))
            for name in terms * (len(terms) > 1)
        ),
        ("Check reward", "env.check_reward, which is never trained on. From the log.", lines("check"), (0,)),
        ("Groups with signal", "The share of groups whose rewards differ.", lines("signal"), (0, 1)),
        ("Entropy", "Of a sampled token, in nats. From the log.", lines("entropy"), (0,)),
        ("KL", "From the reference model, for a sampled token. From the log.", lines("kl"), (0,)),
        ("Completion length", "Sampled tokens in an episode, on average.", lines("length"), (0,)),
        ("Truncated", "The share of episodes that a limit on tokens cut off.", lines("truncated"), (0, 1)),
        (
            "Faults",
            "Failures of a server or grader. None is trained on.",
            [one for one in lines("faults") if any(count for _, count in one.points)],
            (0, 5),
        ),
    ]
    by = Axis(covering=(0, max(1, *(summary.step for summary in summaries))))
    marks = [(run, int(alarm["step"])) for run, summary in enumerate(summaries) for alarm in summary.alarms]
    return [chart(title, note, series, covering, by, marks) for title, note, series, covering in tables if series]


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
