"""Logs in each of nccl-tests' layouts, with figures that are worked out here, apart from the reader."""

import json
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the shared data is not beside this checkout")

SIZES = [2**power for power in range(26, 32)]
#                 factor, redop, root, whether the count is of one rank's part
KINDS = {
    "all_reduce": (lambda n: 2 * (n - 1) / n, "sum", -1, False),
    "all_gather": (lambda n: (n - 1) / n, "none", -1, True),
    "reduce_scatter": (lambda n: (n - 1) / n, "sum", -1, True),
    "alltoall": (lambda n: (n - 1) / n, "none", -1, True),
    "broadcast": (lambda n: 1, "none", 0, False),
    "reduce": (lambda n: 1, "sum", 0, False),
    "sendrecv": (lambda n: 1, "sum", -1, False),
}


def is_reduction(collective):
    return "reduce" in collective


def row(size, algbw, collective="all_reduce", ranks=8, type_="float", wrong=0, era="new"):
    factor, op, root, divided = KINDS[collective]
    count = size // {"float": 4, "int8": 1}[type_] // (ranks if divided else 1)
    leading = {"new": [op, root], "old": [op] * is_reduction(collective) + [root] * (root >= 0), "earliest": [op]}[era]
    cells = [f"{size:12}", f"{count:12}", f"{type_:>8}", *(f"{cell:>6}" for cell in leading)]
    for in_place, speed in enumerate([algbw, algbw * 1.01]):
        time = f"{size / speed / 1e6:7.3f}" if era == "earliest" else f"{size / speed / 1e3:7.1f}"
        unchecked = in_place and collective in ("alltoall", "sendrecv") and era == "new"
        check = "N/A" if unchecked else wrong if era == "new" else "2e-07"
        cells += [time, f"{speed:6.2f}", f"{speed * factor(ranks):6.2f}", f"{check:>6}"]
    return "  ".join(cells)


def log(algbw=100.0, collective="all_reduce", ranks=8, hosts=("n1", "n2"), era="new", named=False, rows=None):
    """Its algbw at 1 GiB is `algbw`, and 1 GB/s more for each doubling."""
    _, _, root, _ = KINDS[collective]
    mark = "" if era == "earliest" else "# "
    lines = [f"# Collective test starting: {collective}_perf"] * named
    lines.append(
        f"{mark}nThread 1 nGpus 1 minBytes {SIZES[0]} maxBytes {SIZES[-1]} step: 2(factor) warmup iters: 5 iters: 20"
    )
    for rank in range(ranks):
        about = {"new": " Group  0 Pid 4100", "old": " Pid 4100", "earliest": ""}[era]
        lines.append(f"#  Rank {rank:2}{about} on {hosts[rank * len(hosts) // ranks]:>10} device  0 [0x1b] A GPU")
    columns = {
        "new": ("size count type redop root", "#wrong"),
        "old": (
            "size count type"
            + " redop" * (is_reduction(collective) or collective == "alltoall")
            + " root" * (root >= 0),
            "error",
        ),
        "earliest": ("bytes N type op", "res"),
    }[era]
    lines += ["#          out-of-place          in-place", f"#  {columns[0]}" + f"  time algbw busbw {columns[1]}" * 2]
    lines += rows or [row(size, algbw - 4 + n, collective, ranks, era=era) for n, size in enumerate(SIZES)]
    return "\n".join([*lines, f"{mark}Out of bounds values : 0 OK", f"{mark}Avg bus bandwidth    : 1", ""])


def native_json(env=()):
    half = {"time": 2**30 / 100e3, "alg_bw": 100.0, "bus_bw": 175.0, "nwrong": 0.0}
    config = {"nthreads": 1, "ngpus": 8, "minimum_bytes": 2**30, "maximum_bytes": 2**30, "step_factor": 2}
    config["devices"] = [{"rank": 0, "group": 0, "hostname": "n1", "device_info": "A GPU"}]
    result = {"size": 2**30, "count": 2**28, "type": "float", "redop": "sum", "root": "    -1"}
    report = {"version": 3, "args": ["build/all_reduce_perf"], "env": list(env), "config": config}
    report["results"] = [{**result, "out_of_place": half, "in_place": half}]
    return json.dumps({**report, "out_of_bounds": {"count": 0, "okay": "true"}, "errors": [""]})
