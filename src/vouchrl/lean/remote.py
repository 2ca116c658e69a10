"""The verifier with its workers on Ray. Each node needs `vouchrl lean setup`."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from vouchrl.core.errors import Fault, require_positive
from vouchrl.core.retry import DEFAULT_RETRIES, retrying
from vouchrl.core.text import StrPath
from vouchrl.grading.actors import RayWorkers
from vouchrl.grading.pool import in_threads
from vouchrl.lean.pool import Pair, Verifier, shares_of
from vouchrl.lean.verdict import Verdict


class RayVerifier:
    """A `Verifier` whose workers are Ray actors.

    It takes the same `options`, and `workers` defaults to this host's number of cores.
    """

    def __init__(
        self, address: str, project: StrPath | None = None, *, workers: int | None = None, **options: Any
    ) -> None:
        self.workers = len(os.sched_getaffinity(0)) if workers is None else workers
        require_positive(workers=self.workers)
        make = functools.partial(Verifier, project and Path(project).absolute(), workers=1, **options)
        self._actors = RayWorkers(address, make, self.workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._actors.close()

    def as_json(self) -> dict[str, Any]:
        return {**self._actors.about, "workers": self.workers}

    def check(self, statement: str, completion: str | None) -> Verdict:
        return self.check_all([(statement, completion)])[0]

    def check_all(self, pairs: Sequence[Pair], progress: Callable[[], object] | None = None) -> list[Verdict]:
        """A lost worker's proofs are checked again. Those that lose a worker every time end in `error`."""

        def work(share: list[int]) -> dict[int, Verdict]:
            try:
                verdicts = retrying(lambda: self._actors.call("check_all", [pairs[n] for n in share]), DEFAULT_RETRIES)
            except Fault as fault:
                verdicts = [Verdict("error", ["worker_died"], "worker", str(fault))] * len(share)
            for _ in share:
                if progress is not None:
                    progress()
            return dict(zip(share, verdicts, strict=True))

        found = in_threads(work, shares_of(pairs, self.workers), self.workers)
        verdicts = {place: verdict for share in found for place, verdict in share.items()}
        return [verdicts[place] for place in range(len(pairs))]


def open_verifier(project: StrPath | None = None, *, ray: str | None = None, **options: Any) -> Verifier | RayVerifier:
    return Verifier(project, **options) if ray is None else RayVerifier(ray, project, **options)
