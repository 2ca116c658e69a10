"""Opening a reward function in one process, in several, or on Ray."""

import functools
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO

from vouchrl.core.errors import require_positive
from vouchrl.core.retry import DEFAULT_RETRIES
from vouchrl.grading.actors import RayWorkers, grader_from
from vouchrl.grading.pool import GraderPool, LocalWorkers
from vouchrl.grading.process import ProcessGrader, parse_spec

GRADER_SECONDS = 300.0
"""The default timeout for one call of a grader on one batch."""


def open_function(
    spec: str,
    folder: Path | None = None,
    *,
    workers: int = 1,
    ray: str | None = None,
    timeout: float = GRADER_SECONDS,
    retries: int = DEFAULT_RETRIES,
    cpus: float = 1.0,
    output: IO[bytes] | None = None,
) -> ProcessGrader | GraderPool:
    """The grader `FILE.py:NAME` or `MODULE:NAME`, to be called with TRL's keywords, and closed when done."""
    require_positive(workers=workers)
    source = parse_spec(spec, folder or Path())
    start = functools.partial(ProcessGrader, *source, timeout=timeout, retries=retries, output=output)
    first = start()
    if ray is not None:
        first.close()
        files = {name: Path(path).read_bytes() for name, path in first.files.items() if first.source.endswith(".py")}
        make = functools.partial(grader_from, first.source, first.name, files, timeout)
        return GraderPool(first, RayWorkers(ray, make, workers, cpus), retries)
    if workers == 1:
        return first
    with ExitStack() as stack:
        members = [stack.enter_context(closing(first if number == 0 else start())) for number in range(workers)]
        stack.pop_all()
    return GraderPool(first, LocalWorkers(members), retries)
