"""Judging a log from its content and the declared terms alone, so that `verify` can reproduce the verdict."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vouchrl.core.errors import InputError, require_positive
from vouchrl.evidence.findings import Findings
from vouchrl.fabric import nodes
from vouchrl.fabric.collectives import parse_collective
from vouchrl.fabric.floors import Floor, parse_floor
from vouchrl.fabric.runs import Run, Samples, assess, curve, figures, size_near
from vouchrl.fabric.tables import Table


@dataclass(frozen=True)
class Terms:
    """What was declared of the cluster, and what is asked of it."""

    collective: str | None = None
    gpus: int | None = None
    """The total number of GPUs on all nodes."""
    gpus_per_node: int | None = None
    line_rate_gbps: float | None = None
    """The network's line rate for each GPU."""
    floor: str | float | None = None
    """GB/s, or the name of a published floor."""

    def resolved(self) -> "Terms":
        numbers = {name: getattr(self, name) for name in ("gpus", "gpus_per_node", "line_rate_gbps")}
        require_positive(**{name: value for name, value in numbers.items() if value is not None})
        if self.gpus and self.gpus_per_node and self.gpus % self.gpus_per_node:
            raise InputError(f"--gpus counts all nodes, and {self.gpus} is no multiple of {self.gpus_per_node}")
        floor = self.chosen_floor
        collective = parse_collective(self.collective) if self.collective else None
        if floor and floor.collective and collective not in (None, floor.collective):
            raise InputError(f"the floor {floor.name} is for {floor.collective}, not {collective}")
        return dataclasses.replace(self, collective=collective)

    @property
    def chosen_floor(self) -> Floor | None:
        return None if self.floor is None else parse_floor(self.floor)


def judge(tables: Sequence[Table], terms: Terms, findings: Findings) -> dict[str, Any]:
    runs, floor = _assessed(tables, terms.collective), terms.chosen_floor
    for number, run in enumerate(runs, 1):
        _judge_run(f"run {number} ({run.collective})" if len(runs) > 1 else "the run", run, terms, findings)
    if terms.collective and runs and all(run.collective != terms.collective for run in runs):
        findings.problem(f"the log has no run of {terms.collective}")
    repeats = _headline_runs(runs, terms.collective or (floor.collective if floor else None))
    headline = _headline(repeats) if repeats else None
    if headline:
        findings.checked.append("busbw against size, time and ranks, in every row")
    elif findings.verdict != "fail" and not findings.undecided:
        findings.undecided.append("no run was measured")
    if not (terms.gpus or terms.gpus_per_node):
        findings.not_checked.append("ranks and hosts: --gpus and --gpus-per-node declare them")
    return {
        "runs": [run.as_json() for run in runs],
        "headline": headline,
        "line_rate": _line_rate(headline, terms.line_rate_gbps),
        "floor": _judge_floor(floor, repeats, findings),
        "nodes": _judge_nodes(runs, findings),
    }


def _assessed(tables: Sequence[Table], declared: str | None) -> list[Run]:
    """Assess each table. If some fit the declared collective, those that fail as it may be of other collectives."""
    runs = [assess(table, declared) for table in tables]
    if any(run.status == "ok" and run.named_by == "declared" for run in runs):
        return [assess(table) if run.status == "failed" else run for table, run in zip(tables, runs, strict=True)]
    return runs


def _append_once(texts: list[str], text: str) -> None:
    if text not in texts and len(texts) < 100:
        texts.append(text)


def _judge_run(name: str, run: Run, terms: Terms, findings: Findings) -> None:
    if run.status == "failed":
        findings.problem(f"{name} failed: {run.reason}")
    elif run.status != "ok":
        _append_once(findings.undecided, f"{name} is {run.status}: {run.reason}")
    elif run.wrong_values is None:
        _append_once(findings.not_checked, f"the values of {name}: it ran with checking off")
    else:
        _append_once(findings.checked, "the values, at every size")
    for note in run.notes if run.status == "ok" else []:
        _append_once(findings.not_checked, note)
    if run.status == "ok" and run.ranks is None:
        _append_once(findings.not_checked, f"the ranks of {name}: its list of devices is missing")
    if run.status not in ("ok", "single_rank") or not (terms.gpus or terms.gpus_per_node):
        return
    hosts = run.hosts
    if run.ranks is None or (terms.gpus_per_node and hosts.total() != run.ranks):
        _append_once(findings.undecided, f"{name} does not list all its devices, to hold against those declared")
    elif terms.gpus and run.ranks != terms.gpus:
        findings.problem(f"{name} has {run.ranks} rank{'s' * (run.ranks > 1)}, and {terms.gpus} GPUs were declared")
    elif odd := [host for host, count in hosts.items() if terms.gpus_per_node not in (None, count)]:
        findings.problem(f"{name} has {hosts[odd[0]]} ranks on {odd[0]}, and {terms.gpus_per_node} were declared")
    else:
        _append_once(findings.checked, f"ranks{' and hosts' * bool(terms.gpus_per_node)}, against those declared")


def _pooled(runs: Sequence[Run], placement: str | None) -> Samples:
    pooled: Samples = defaultdict(list)
    for run in runs:
        for size, values in run.samples.get(placement or "", {}).items():
            pooled[size] += values
    return pooled


def _headline_runs(runs: list[Run], collective: str | None) -> list[Run]:
    """Return the runs that give the headline, which are repeats of one measurement.

    Among several measurements, those in `float` come first, then those with the most ranks, and then the slowest.
    """
    runs = [run for run in runs if run.status == "ok"]
    names = [run.collective for run in runs]
    collective = collective or ("all_reduce" if "all_reduce" in names else next(iter(names), None))
    alike = defaultdict(list)
    for run in runs:
        if run.collective == collective:
            alike[run.ranks, run.ranks_per_group, run.type, run.placement, frozenset(run.hosts)].append(run)

    def order(repeats: list[Run]) -> tuple[bool, int, float]:
        first = repeats[0]
        return first.type != "float", -(first.ranks or 0), figures(_pooled(repeats, first.placement))["busbw_GBps"]

    return min(alike.values(), key=order, default=[])


def _headline(repeats: list[Run]) -> dict[str, Any]:
    first, samples = repeats[0].as_json(), _pooled(repeats, repeats[0].placement)
    about = ("collective", "backend", "ranks", "ranks_per_group", "hosts", "devices", "type", "placement")
    found = figures(samples)
    values = samples[found["busbw_at_bytes"]]
    return {**{key: first[key] for key in about}, "repeats": len(values), "range": [min(values), max(values)], **found}


def _line_rate(headline: dict[str, Any] | None, gbps: float | None) -> dict[str, Any] | None:
    if gbps is None or headline is None:
        return None
    ratio, hosts = headline["busbw_Gbps"] / gbps, len(headline["hosts"])
    caveats = {
        "one host never uses the network": hosts == 1,
        "on two hosts, tree and NVLS algorithms can exceed the wire's rate": hosts == 2
        and headline["backend"] != "torch-gloo",
        "more than the line rate means that much of the traffic never crossed the wire": hosts != 1 and ratio > 1,
        "messages this small measure latency": headline["busbw_at_bytes"] < 2**26,
    }
    return {
        "gbps": gbps,
        "delivered_over_line_rate": round(min(ratio, 1e300), 4),
        "caveats": [text for text, holds in caveats.items() if holds],
    }


def _judge_floor(floor: Floor | None, repeats: list[Run], findings: Findings) -> dict[str, Any] | None:
    if floor is None:
        findings.not_checked.append("whether the bandwidth is enough: --floor sets the least")
        return None
    measured, wanted = None, f"the floor of {floor.busbw_GBps:g} GB/s ({floor.source})"
    if not repeats:
        findings.undecided.append(f"no run of {floor.collective or 'any kind'} can be held against {wanted}")
    elif floor.hosts and (len(repeats[0].hosts), repeats[0].ranks_per_group) != (floor.hosts, floor.ranks):
        findings.undecided.append(f"{wanted} is for {floor.ranks} GPUs on {floor.hosts} host{'s' * (floor.hosts > 1)}")
    elif floor.sizes:
        curves = [curve(_pooled(repeats, placement)) for placement in floor.placements]
        values = [points.get(size_near(points, size) or 0) for points in curves if points for size in floor.sizes]
        if values and None not in values:
            measured = round(statistics.fmean(value for value in values if value is not None), 6)
        else:
            sizes = ", ".join(str(size // 2**30) for size in floor.sizes)
            findings.undecided.append(f"{wanted} is for {sizes} GiB {' and '.join(floor.placements)}: not measured")
    else:
        measured = figures(_pooled(repeats, repeats[0].placement))["busbw_GBps"]
    if measured is not None and measured < floor.busbw_GBps:
        findings.problem(f"{measured:g} GB/s is under {wanted}")
    elif measured is not None:
        findings.checked.append(f"{measured:g} GB/s reaches {wanted}")
    return {"name": floor.name, "busbw_GBps": floor.busbw_GBps, "source": floor.source, "measured_GBps": measured}


def _judge_nodes(runs: list[Run], findings: Findings) -> dict[str, Any] | None:
    pairs = [pair for run in runs for pair in run.table.pairs]
    if not pairs:
        findings.not_checked.append("whether one node is slow: --torch tests pairs, on three nodes or more")
        return None
    for pair in pairs:
        if pair.half.wrong or not nodes.adds_up(pair):
            fault = "gave wrong values" if pair.half.wrong else "has figures that do not add up"
            findings.problem(f"the pair of {' and '.join(pair.nodes)} {fault}")
    found = nodes.diagnose([pair for pair in pairs if nodes.adds_up(pair)])
    for node in found["slow"]:
        findings.problem(f"{node} is slow: with a healthy node it gave under {nodes.SLOW:.0%} of the fastest pair")
    if found["untested"]:
        findings.undecided.append(f"these suspects were not tried with a healthy node: {', '.join(found['untested'])}")
    elif not found["slow"]:
        findings.checked.append(f"none of {len(found['healthy'])} nodes is slower than the others")
    for pair in found["pairs"]:
        if not pair["sound"] and set(pair["nodes"]) <= set(found["healthy"]):
            names = " and ".join(pair["nodes"])
            _append_once(findings.not_checked, f"why {names} were slow together, though each is fast with others")
    return found
