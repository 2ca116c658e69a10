"""Rendering the page. All text is escaped, and the page's own policy forbids scripts and requests."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vouchrl.core.errors import MALFORMED, CheckFailed, described
from vouchrl.core.text import size_text
from vouchrl.evidence.files import write_atomically
from vouchrl.evidence.findings import Findings
from vouchrl.evidence.record import REPORT, Record
from vouchrl.report.charts import Axis, Series, chart
from vouchrl.report.summary import Summary, summarise
from vouchrl.runs.integrity import check_run


def _run_charts(summaries: list[Summary]) -> list[dict[str, Any]]:
    def lines(name: str) -> list[Series]:
        return [Series(run, getattr(summary, name)) for run, summary in enumerate(summaries)]

    held_out = []
    for run, summary in enumerate(summaries):
        means = {name: score["mean"] for name, score in summary.scores.items()}
        ends = {"before": 0, "after": summary.step}
        held_out.append(Series(run, [(step, means[name]) for name, step in ends.items() if name in means], "marks"))
        if "constant" in means:
            held_out.append(Series(run, [(step, means["constant"]) for step in ends.values()], "baseline"))
    return [
        chart("Reward", "Line: training. Dots: held out. Dashes: best constant answer.", lines("reward") + held_out),
        chart("Groups with signal", "The share of groups whose rewards differ.", lines("signal"), (0, 1)),
        chart("Completion length", "Sampled tokens in an episode, on average.", lines("length")),
        chart("Faults", "Failures of a server or grader. None is trained on.", lines("faults"), (0, 5)),
    ]


def _probe_charts(summaries: list[Summary]) -> list[dict[str, Any]]:
    series = [
        Series(run, [(round(math.log2(point["bytes"]), 2), point["busbw_GBps"]) for point in headline["curve"]])
        for run, summary in enumerate(summaries)
        if summary.kind == "probe" and (headline := summary.result.get("headline"))
    ]
    by_size = Axis("message size", lambda power: size_text(2**power), ())
    return [chart("Bus bandwidth", "GB/s; of repeats, the median.", series, by=by_size)] if series else []


def _charts(summaries: list[Summary]) -> list[dict[str, Any]]:
    runs = _run_charts(summaries) if any(summary.length for summary in summaries) else []
    return runs + _probe_charts(summaries)


@functools.cache
def load_templates() -> Any:
    import jinja2

    loader = jinja2.PackageLoader("vouchrl.report", ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    templates.filters["size"] = size_text
    templates.get_template("result.html")
    return templates.get_template("page.html")


def write_report(records: Sequence[tuple[Path, dict[str, Any]]], out: Path) -> Path:
    """One page for these records, each with the verdict that was reached on it. Several runs overlay."""
    import jinja2

    summaries = [summarise(source, verdict) for source, verdict in records]
    try:
        page = load_templates().render(runs=summaries, charts=_charts(summaries))
    except (jinja2.TemplateError, *MALFORMED) as error:  # a record may be a stranger's
        raise CheckFailed(f"a record is too malformed to show: {described(error)}") from error
    write_atomically(out, page.encode(errors="replace"))
    return out


def write_report_of_closed_run(record: Record) -> None:
    """The page that a run leaves. Its files were hashed as they were sealed, and are not all read again for it."""
    findings = Findings(
        not_checked=["the signer, the files, the rewards and the updates: `vouchrl verify` checks them"]
    )
    check_run(record, findings)
    write_report([(record.path, findings.as_json())], record.path.with_name(REPORT))
