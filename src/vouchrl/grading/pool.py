"""Several workers behind one grader: processes here, or actors on Ray."""

import itertools
import math
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, Protocol, TypeVar

from vouchrl.core.episode import Score
from vouchrl.core.errors import VouchError
from vouchrl.core.retry import retrying
from vouchrl.grading.messages import Reply
from vouchrl.grading.process import ProcessGrader
from vouchrl.grading.scores import LOG_HOOKS

T = TypeVar("T")
R = TypeVar("R")

# Each batch is cut finer than the pool, so that a slow or retried share does not leave the other workers idle for long.
_SHARES_A_WORKER = 2


class Workers(Protocol):
    size: int

    def call(self, method: str, *arguments: Any) -> Any:
        """Call `method` on a free worker, from any thread. If the worker is lost, replace it and raise `Fault`."""

    def close(self) -> None: ...


class LocalWorkers:
    """Local workers. Each member wraps one process, and restarts it if it dies."""

    def __init__(self, members: Sequence[Any]) -> None:
        self.size, self._members, self._idle = len(members), members, queue.SimpleQueue[Any]()
        for member in members:
            self._idle.put(member)

    def call(self, method: str, *arguments: Any) -> Any:
        member = self._idle.get()
        try:
            return getattr(member, method)(*arguments)
        finally:
            self._idle.put(member)

    def close(self) -> None:
        for member in self._members:
            member.close()


def in_threads(work: Callable[[T], R], shares: Sequence[T], threads: int) -> list[R]:
    """Map `work` over `shares` in threads, and raise the first error at once.

    Shares that are still running then end when their workers are closed.
    """
    pool = ThreadPoolExecutor(threads)
    try:
        futures = [pool.submit(work, share) for share in shares]
        for future in as_completed(futures):
            future.result()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _shares(prompts: Sequence[Any], workers: int) -> list[slice]:
    """Split a batch into slices of whole groups, since a grader may compare the completions of one prompt."""
    least = math.ceil(len(prompts) / (workers * _SHARES_A_WORKER)) if workers > 1 else len(prompts)
    starts = [0]
    for place in range(1, len(prompts)):
        if place - starts[-1] >= least and prompts[place] != prompts[place - 1]:
            starts.append(place)
    return [slice(start, end) for start, end in itertools.pairwise([*starts, len(prompts)])]


class GraderPool:
    """A `Grader` that shares each batch among `workers`, which are copies of `first`. Close it when done."""

    def __init__(self, first: ProcessGrader, workers: Workers, retries: int) -> None:
        self.source, self.name, self.files, self.signature = first.source, first.name, first.files, first.signature
        self.keywords, self.required, self.reference = first.keywords, first.required, first.reference
        self._workers, self._retries = workers, retries
        self._is_closed = False

    def __call__(self, **keywords: Any) -> list[Score]:
        count = len(keywords["completions"])
        data = {name: value for name, value in keywords.items() if name not in LOG_HOOKS}

        def attempt(share: slice) -> Reply:
            if self._is_closed:
                raise VouchError("the grader is closed")
            part = {name: v[share] if isinstance(v, list) and len(v) == count else v for name, v in data.items()}
            reply: Reply = self._workers.call("ask", part)
            if isinstance(reply.scores, VouchError):
                raise reply.scores
            return reply

        shares, scores = _shares(keywords.get("prompts") or range(count), self._workers.size), list[Score]()
        for reply in in_threads(
            lambda share: retrying(lambda: attempt(share), self._retries), shares, self._workers.size
        ):
            assert not isinstance(reply.scores, VouchError)
            reply.logs.release(keywords)
            scores += reply.scores
        return scores

    def close(self) -> None:
        self._is_closed = True
        self._workers.close()
