"""The collectives: their names, their bus bandwidth, and how their tables tell them apart."""

import bisect
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from vouchrl.core.errors import InputError, nearest
from vouchrl.fabric.tables import IN_PLACE, OUT_OF_PLACE, Half, Row, Table, element_size

_MOST_RANKS = 2**20


def _remote_fraction(ranks: int) -> float:
    return (ranks - 1) / ranks


@dataclass(frozen=True)
class Collective:
    factor: Callable[[int], float]
    """Maps the number of ranks to the ratio of bus bandwidth to algorithm bandwidth (size / time)."""
    reduces: bool = False
    has_root: bool = False
    is_divided: bool = False
    """Whether the count column gives the elements of one rank's part, and not of the whole buffer."""
    checks_in_place: bool = True


# If a table fits several collectives, the first in this order is chosen.
COLLECTIVES = {
    "all_reduce": Collective(lambda ranks: 2 * _remote_fraction(ranks), reduces=True),
    "all_gather": Collective(_remote_fraction, is_divided=True),
    "reduce_scatter": Collective(_remote_fraction, reduces=True, is_divided=True),
    "alltoall": Collective(_remote_fraction, is_divided=True, checks_in_place=False),
    "broadcast": Collective(lambda _: 1, has_root=True),
    "reduce": Collective(lambda _: 1, reduces=True, has_root=True),
    "sendrecv": Collective(lambda _: 1, checks_in_place=False),
    "gather": Collective(_remote_fraction, has_root=True, is_divided=True),
    "scatter": Collective(_remote_fraction, has_root=True, is_divided=True),
    "hypercube": Collective(_remote_fraction, is_divided=True),
    "alltoallv": Collective(_remote_fraction, is_divided=True, checks_in_place=False),
}
# These are never inferred, because their tables look like others' and less of alltoallv's can be checked.
_RARE = ("hypercube", "alltoallv")


def collective_in(program: str | None) -> str | None:
    """The collective that a name such as `./build/all_reduce_perf_mpi` or `AllReduce` means."""
    letters = re.sub(r"[^a-z]", "", re.split(r"[/\\]", program or "")[-1].lower())
    found = [name for name in COLLECTIVES if name.replace("_", "") in letters]
    return max(found, key=len, default=None)


def parse_collective(text: str) -> str:
    name = collective_in(text)
    if name is None or re.sub(r"[^a-z]|perf.*", "", text.lower()) != name.replace("_", ""):
        raise InputError(f"no collective is called {text!r}{nearest(text, COLLECTIVES)}")
    return name


def factor_bounds(size: int, half: Half) -> tuple[float, float]:
    """Return the range of busbw / algbw factors that is consistent with the printed numbers, given their rounding."""
    low, high = half.busbw.ends
    if half.time is None:
        slowest, fastest = half.algbw.ends
    else:
        shortest, longest = half.time.ends
        slowest, fastest = size / 1000 / longest, size / 1000 / shortest if shortest else math.inf
    if not math.isfinite(high + half.algbw.value) or math.isnan(slowest):
        return (0.0, math.inf) if fastest == math.inf and high == math.inf else (math.inf, 0.0)
    return (low / fastest if fastest else math.inf if low else 0.0), (high / slowest if slowest else math.inf)


def inconsistent_rows(table: Table, name: str, ranks: int) -> Iterator[Row]:
    """The rows whose busbw or count does not follow from their size, their time and `ranks`."""
    collective = COLLECTIVES[name]
    for row in table.rows:
        width = element_size(row.type)
        if row.elements is not None and width and name != "alltoallv":
            whole = row.elements * width
            if row.size not in (whole, whole * ranks if collective.is_divided else whole):
                yield row
                continue
        for half in row.halves.values():
            is_own_base = name == "alltoallv"  # its algbw is computed from the busiest rank's bytes
            low, high = factor_bounds(row.size, half._replace(time=None) if is_own_base else half)
            if not low <= (1 if name == "hypercube" and half.time is None else collective.factor(ranks)) <= high:
                yield row
                break


def implied_ranks(table: Table, name: str) -> int:
    """The fewest ranks that the bandwidths and counts allow, for a table that lists no devices."""
    largest = max(table.rows, key=lambda row: row.size)
    part = (largest.elements or 0) * (element_size(largest.type) or 0)
    if COLLECTIVES[name].is_divided and 0 < part < largest.size:
        return largest.size // part
    least = max(factor_bounds(row.size, half)[0] for row in table.rows for half in row.halves.values())
    is_lone = all(not half.busbw.value and half.algbw.value for half in largest.halves.values())
    fewest = 1 if is_lone else 2
    return fewest + bisect.bisect_left(range(fewest, _MOST_RANKS), least, key=COLLECTIVES[name].factor)


def may_print(name: str, row: Row) -> bool:
    """Whether the row's operation and root suit the collective."""
    reduces, has_root = row.op not in (None, "none"), row.root is not None and row.root >= 0
    return COLLECTIVES[name].has_root == has_root and (COLLECTIVES[name].reduces == reduces or name == "sendrecv")


def by_columns(table: Table) -> list[str]:
    """Return the collectives that usually print rows with these columns, without looking at the numbers."""
    row = table.rows[0]
    found = [name for name in COLLECTIVES if may_print(name, row)]
    # An empty cell under a redop header, which all_gather never printed.
    if row.op is None and "redop" in table.columns:
        found = [name for name in found if name != "all_gather"]
    elif row.op is None:
        found = [name for name in found if not name.startswith("alltoall")]
    out, inside = row.halves.get(OUT_OF_PLACE), row.halves.get(IN_PLACE)
    if out and inside and out.wrong is not None:
        found = [name for name in found if COLLECTIVES[name].checks_in_place == (inside.wrong is not None)] or found
    return found


def matching_collectives(table: Table, ranks: int | None) -> list[str]:
    """The common collectives that could have printed this table."""
    common = (name for name in by_columns(table) if name not in _RARE)
    return [name for name in common if not any(inconsistent_rows(table, name, ranks or implied_ranks(table, name)))]
