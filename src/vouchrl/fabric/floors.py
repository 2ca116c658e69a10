"""The least bandwidth that passes: the user's own figure, or a published one with its conditions."""

import math
from dataclasses import dataclass

from vouchrl.core.errors import InputError, nearest
from vouchrl.fabric.tables import IN_PLACE, OUT_OF_PLACE

_GIB = 2**30


@dataclass(frozen=True)
class Floor:
    name: str
    busbw_GBps: float
    source: str = "given by the user"
    collective: str | None = None
    hosts: int | None = None
    ranks: int | None = None
    sizes: tuple[int, ...] = ()
    """The floor applies to the mean over these sizes and `placements`.

    If there are none, it applies to the headline.
    """
    placements: tuple[str, ...] = (OUT_OF_PLACE, IN_PLACE)


def _azure(name: str, busbw: float, gib: int, size: str) -> Floor:
    source = f"Azure/azurehpc-health-checks, conf/{size}.conf"
    return Floor(f"azure-{name}", busbw, source, "all_reduce", 1, 8, (gib * _GIB,))


def _amd(name: str, busbw: float) -> Floor:
    source = "ROCm/system-acceptance-docs, docs/common/rccl-benchmarking.md"
    return Floor(f"amd-{name}", busbw, source, "all_reduce", 1, 8, (8 * _GIB,), (IN_PLACE,))


def _google(name: str, busbw: float) -> Floor:
    source = f"GoogleCloudPlatform/cluster-health-scanner, deploy/helm/health_checks/nccl_healthcheck/{name}.yaml"
    return Floor(f"gcp-{name}", busbw, source, "all_gather", 2, 16, (2 * _GIB, 4 * _GIB, 8 * _GIB))


PUBLISHED = {
    floor.name: floor
    for floor in [
        _azure("a100", 228, 8, "nd96asr_v4"),
        _azure("h100", 460, 16, "nd96isr_h100_v5"),
        _azure("h200", 431, 16, "nd96isr_h200_v5"),
        _azure("mi300x", 314, 16, "nd96isr_mi300x_v5"),
        _amd("mi300x", 304),
        _amd("mi350x", 350),
        _amd("mi355x", 350),
        _google("a3", 60),
        _google("a3plus", 150),
        _google("a3ultra", 250),
        _google("a4", 250),
    ]
}


def parse_floor(given: str | float) -> Floor:
    try:
        busbw = float(given)
    except ValueError:
        if (name := str(given).lower()) in PUBLISHED:
            return PUBLISHED[name]
        raise InputError(f"--floor takes GB/s or one of {', '.join(PUBLISHED)}{nearest(name, PUBLISHED)}") from None
    if not 0 < busbw < math.inf:
        raise InputError("--floor must be a number above 0")
    return Floor("given", busbw)
