"""What the verifier costs on this machine."""

import contextlib
import os
import statistics
import time
from typing import Any

import psutil

from vouchrl.core.errors import Fault
from vouchrl.lean.bank import groups_of_proofs
from vouchrl.lean.pool import Verifier


def _drop_page_cache(verifier: Verifier) -> None:
    """Ask the kernel to drop the libraries from its page cache. It keeps the pages that another process has mapped."""
    for folder in verifier.toolchain.search_path:
        for file in folder.rglob("*.olean*"):
            with contextlib.suppress(OSError), file.open("rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _import_seconds(verifier: Verifier, header: str) -> float:
    """Time a new worker from its start to its first verdict."""
    verifier.end_idle_workers()
    return verifier.check(f"{header}theorem first : True := by sorry", "trivial").seconds


def throughput(verifier: Verifier, pairs: list[tuple[str, str]]) -> dict[str, Any]:
    began = time.perf_counter()
    verdicts = verifier.check_all(pairs)
    seconds = time.perf_counter() - began
    if refused := [verdict for verdict in verdicts if verdict.outcome != "accepted"]:
        raise Fault(f"a proof that was being timed is not accepted: {refused[0].explanation}")
    cuts = statistics.quantiles([1000 * verdict.seconds for verdict in verdicts], n=100, method="inclusive")
    percentiles = {f"p{share}_ms": cuts[share - 1] for share in (50, 90, 99)}
    return {"proofs": len(pairs), "proofs_per_second": len(pairs) / seconds, **percentiles}


def pss_mib(verifier: Verifier) -> list[float | None]:
    """Return each worker's proportional set size (PSS), which divides shared pages among their processes."""
    shares: list[float | None] = []
    for worker in verifier.live_workers():
        try:
            shares.append(worker.process.memory_full_info().pss / 2**20)
        except psutil.Error:
            shares.append(None)
    return shares


def measure(verifier: Verifier, header: str, groups: int) -> dict[str, Any]:
    """Measure import time, throughput and memory on generated proofs, each with `header` put before it."""
    files = {(stat.st_ino, stat.st_size) for path in verifier.toolchain.root.rglob("*") if (stat := path.lstat())}
    verifier.end_idle_workers()
    _drop_page_cache(verifier)
    imports = {"cold_import_s": _import_seconds(verifier, header), "warm_import_s": _import_seconds(verifier, header)}

    def pairs(count: int, size: int) -> list[tuple[str, str]]:
        start = (
            f"{header}-- {count} groups of {size}\n"  # or a worker would remember proofs from the measurement before
        )
        return [(start + statement, start + proof) for statement, proof in groups_of_proofs(count, size)]

    verifier.check_all(pairs(5 * verifier.workers, 1))
    return {
        "install_mib": sum(size for _, size in files) / 2**20,
        **imports,
        "distinct_statements": throughput(verifier, pairs(8 * groups, 1)),
        "groups_of_eight": throughput(verifier, pairs(groups, 8)),
        "pss_mib": pss_mib(verifier),
    }
