"""Writing our own measurements in nccl-tests' layout, so that one parser checks both."""

from collections.abc import Sequence

from vouchrl.fabric.collectives import COLLECTIVES
from vouchrl.fabric.launcher import Sweep
from vouchrl.fabric.tables import Half, Pair, RoundedNumber

_COLUMNS = "{:>13} {:>13} {:>6} {:>6} {:>5} {:>14} {:>12} {:>12} {:>7}"


def heading(backend: str, sweep: Sweep, devices: Sequence[tuple[str, int, str]]) -> str:
    """`devices` are each rank's host, local number and name."""
    lines = [
        "# Collective test starting: all_reduce",
        f"# Back end: {backend}",
        f"# nThread 1 nGpus 1 minBytes {sweep.min_bytes} maxBytes {sweep.max_bytes} step: {sweep.step_factor}(factor)"
        f" warmup iters: {sweep.warmups} iters: {sweep.iterations} validation: 1",
        *(f"#  Rank {rank} on {host} device {local} {name}" for rank, (host, local, name) in enumerate(devices)),
        f"#{'in-place':>70}",
        "#" + _COLUMNS.format("size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong")[1:],
        "#" + _COLUMNS.format("(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "")[1:],
    ]
    return "\n".join(lines)


def _cells(size: int, ranks: int, seconds: float, wrong: int) -> list[str]:
    algbw = size / 1e9 / seconds
    return [
        f"{seconds * 1e6:.2f}",
        f"{algbw:.6f}",
        f"{algbw * COLLECTIVES['all_reduce'].factor(ranks):.6f}",
        str(wrong),
    ]


def row(size: int, ranks: int, seconds: float, wrong: int) -> str:
    return _COLUMNS.format(size, size // 4, "float", "sum", -1, *_cells(size, ranks, seconds, wrong))


def pair(stage: str, nodes: tuple[str, str], size: int, ranks: int, seconds: float, wrong: int) -> tuple[Pair, str]:
    """Return a pair's measurement as the parser will read it back, and the line to print for it."""
    cells = _cells(size, ranks, seconds, wrong)
    time, algbw, busbw = map(RoundedNumber.of, cells[:3])
    line = f"# Pair {stage} {' '.join(nodes)} ranks {ranks} bytes {size} {' '.join(cells)}"
    return Pair(stage, nodes, size, ranks, Half(time, algbw, busbw, wrong)), line


def footer(failed_checks: int) -> str:
    return f"# Out of bounds values : {failed_checks} {'FAILED' if failed_checks else 'OK'}"
