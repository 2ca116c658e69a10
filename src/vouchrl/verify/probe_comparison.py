"""`compare`, and two probes side by side once both have verified."""

from typing import Any

from vouchrl.core.errors import InputError
from vouchrl.core.text import StrPath
from vouchrl.evidence.findings import Findings
from vouchrl.fabric.runs import HEADLINE_BYTES, size_near
from vouchrl.verify.records import verify
from vouchrl.verify.run_comparison import compare_runs

_CONDITIONS = ("collective", "backend", "ranks", "ranks_per_group", "placement")


def compare(before: StrPath, after: StrPath, *, tolerance: float = 0.1, key: StrPath | None = None) -> dict[str, Any]:
    """Compare two probes or two runs.

    Of probes, it fails where `after` is slower by more than the share `tolerance`, at the headline's size.
    """
    if not 0 <= tolerance < 1:
        raise InputError("--tolerance is a share, from 0 up to 1")
    findings, headlines = Findings(), []
    both = [verify(path, key=key) for path in (before, after)]
    if all(any(claim["name"] == "updates" for claim in verified["claims"]) for verified in both):
        return compare_runs(both)
    if any(verified["kind"] not in ("probe", None) for verified in both):
        kinds = " and ".join(f"{one['path']} is of kind {one['kind']!r}" for one in both if one["kind"])
        raise InputError(f"only two probes or two runs can be compared, but {kinds}")
    for path, verified in zip((before, after), both, strict=True):
        headlines.append(verified.get("headline") or {})
        if verified["verdict"] != "pass":
            findings.problem(f"{path} does not verify: {[*verified['problems'], *verified['undecided']][0]}")
        elif not headlines[-1]:
            findings.undecided.append(f"{path} holds no measurement, or a run that is not ok")
        elif verified["recorded_verdict"] != "pass":
            findings.not_checked.append(f"why the probe in {path} is itself {verified['recorded_verdict']}")
    old, new = ({point["bytes"]: point["busbw_GBps"] for point in one.get("curve", [])} for one in headlines)
    points = {
        size: {"bytes": size, "before_GBps": old[size], "after_GBps": new[size], "ratio": new[size] / old[size]}
        for size in sorted(old.keys() & new.keys())
        if old[size]
    }
    at = points.get(size_near(points, HEADLINE_BYTES) or max(points, default=0))
    if not findings.problems and not findings.undecided:
        _judge(headlines[0], headlines[1], at, tolerance, findings)
    return {"verdict": findings.verdict, "headline": at, "curve": list(points.values()), **findings.lists()}


def _judge(
    old: dict[str, Any], new: dict[str, Any], at: dict[str, Any] | None, tolerance: float, findings: Findings
) -> None:
    differences = [f"{name} is {old[name]} and then {new[name]}" for name in _CONDITIONS if old[name] != new[name]]
    if len(old["hosts"]) != len(new["hosts"]):
        differences.append(f"hosts are {len(old['hosts'])} and then {len(new['hosts'])}")
    if differences or at is None:
        findings.undecided.append(f"they measure different things: {', '.join(differences) or 'no size is in both'}")
    elif at["ratio"] < 1 - tolerance:
        findings.problem(f"the second is {1 - at['ratio']:.1%} slower at {at['bytes']:,} bytes")
    else:
        findings.checked.append(f"the second gives {at['ratio']:.1%} of the first at {at['bytes']:,} bytes")
