"""The verifier: a pool of warm workers, each reused for statements that have the same imports."""

import contextlib
import dataclasses
import logging
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from vouchrl.core.errors import InputError, require_positive
from vouchrl.core.limits import PROOF_MIB, PROOF_SECONDS
from vouchrl.grading.pool import in_threads
from vouchrl.lean.extraction import readings
from vouchrl.lean.installer import built_worker, sources_sha256
from vouchrl.lean.process import Worker, WorkerLost
from vouchrl.lean.sandbox import Launcher
from vouchrl.lean.source import Statement
from vouchrl.lean.toolchain import find_toolchain
from vouchrl.lean.verdict import Verdict

LONGEST_TEXT = 2**20
NO_SANDBOX_VARIABLE = "VOUCHRL_LEAN_NO_SANDBOX"

_STATEMENT_SECONDS = 60.0
_SEARCH_SECONDS = 300.0  # for a worker to index the library, at the first `exact?`
_SPARE_WORKERS = 2  # extra idle workers to keep, for other sets of imports than those in use
_WORKER_MIB = {False: 512, True: 4096}  # with Lean's own library, and with a project's, which may be Mathlib

log = logging.getLogger(__name__)


def free_mib() -> float:
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # a container's own limit
        group = Path("/sys/fs/cgroup")
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((group / "memory.max").read_text()) - int(used))
    return free / 2**20


def shares_of(pairs: Sequence[tuple[str, str]], workers: int) -> list[list[int]]:
    """Split the indices of `pairs` into shares of one statement each, ordered so that equal imports are adjacent."""
    groups = defaultdict[str, list[int]](list)
    for place, (statement, _) in enumerate(pairs):
        groups[statement].append(place)
    by_imports = sorted(groups, key=lambda statement: Statement.of(statement[:2000]).imports)
    size = max(1, min(16, len(pairs) // workers))
    return [groups[key][first : first + size] for key in by_imports for first in range(0, len(groups[key]), size)]


class Verifier:
    """Checks proofs, from any number of threads. Close it when done.

    Args:
        project: a lake project, whose toolchain and libraries are used. By default `VOUCHRL_LEAN_PROJECT`, or none.
        workers: how many proofs are checked at once. By default as many as cores and free memory allow.
        timeout: seconds for a proof.
        memory_mib: what a proof may take, beyond what its imports do.
        sandbox: False goes without bubblewrap.
        fresh_forks: a new fork for each proof, and not only after one that has failed or grown. It is slower.
    """

    def __init__(
        self,
        project: str | os.PathLike[str] | None = None,
        *,
        workers: int | None = None,
        timeout: float = PROOF_SECONDS,
        memory_mib: int = PROOF_MIB,
        sandbox: bool = True,
        fresh_forks: bool = False,
    ) -> None:
        require_positive(timeout=timeout, memory_mib=memory_mib, workers=1 if workers is None else workers)
        if timeout > 86_400 or memory_mib > 2**24:
            raise InputError("--timeout may be a day at most, and --memory-mib 16,777,216")
        self.toolchain = find_toolchain(project)
        self._program = built_worker(self.toolchain)
        sandbox = sandbox and os.environ.get(NO_SANDBOX_VARIABLE) != "1"
        self.launcher = Launcher.of(self.toolchain, [self._program.parent], sandbox)
        if not sandbox:
            log.warning("Lean runs without its sandbox")
        self.timeout, self.memory_mib, self._fresh_forks = timeout, memory_mib, fresh_forks
        self._needed_mib = _WORKER_MIB[self.toolchain.project is not None] + memory_mib
        self.workers = workers or max(1, min(len(os.sched_getaffinity(0)), int(free_mib() // self._needed_mib)))
        self._turns, self._lock = threading.Semaphore(self.workers), threading.Lock()
        self._idle: list[Worker] = []
        """The least recently used first."""
        self._busy: dict[Worker, threading.Event | None] = {}
        """Maps each busy worker to the event that is set if the `check_all` call that uses it is interrupted."""
        self._thread = threading.local()
        self.is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End every worker. Checks that are under way end in `error`."""
        with self._lock:
            self.is_closed = True
            for worker in self._busy:
                worker.kill()
        self.end_idle_workers()

    def end_idle_workers(self) -> None:
        """End the idle workers to free their memory. Later checks start new ones."""
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def as_json(self) -> dict[str, Any]:
        limits = {"workers": self.workers, "timeout": self.timeout, "memory_mib": self.memory_mib}
        return {**self.toolchain.as_json(), "worker": sources_sha256(), "sandbox": bool(self.launcher.prefix), **limits}

    def live_workers(self) -> list[Worker]:
        with self._lock:
            return [*self._idle, *self._busy]

    def check(
        self,
        statement: str,
        completion: str,
        *,
        timeout: float | None = None,
        memory_mib: int | None = None,
        gate: bool = True,
        audit: bool = True,
    ) -> Verdict:
        """The verdict on `completion` as a proof of `statement`. `gate` and `audit` are off only in ablations."""
        if len(statement) > LONGEST_TEXT:
            return Verdict("error", ["bad_statement"], "statement", f"it is longer than {LONGEST_TEXT:,} characters")
        if len(completion) > LONGEST_TEXT:
            return Verdict("rejected", ["too_long"], "extraction", f"it is longer than {LONGEST_TEXT:,} characters")
        posed, seconds = Statement.of(statement.replace("\r\n", "\n")), timeout or self.timeout
        if posed.name is None or any(not name.isprintable() or len(name) > 1000 for name in posed.imports):
            return Verdict("error", ["bad_statement"], "statement", "it has no theorem, or an import is no name")
        request = {
            "statement": posed.text,
            "gate": gate,
            "audit": audit,
            "mebibytes": int(memory_mib or self.memory_mib),
        }
        request |= {"milliseconds": math.ceil(1000 * seconds), "statementMilliseconds": int(1000 * _STATEMENT_SECONDS)}
        request["freshFork"] = self._fresh_forks
        verdicts = list[Verdict]()
        with self._turns:
            began = time.perf_counter()
            for code in readings(posed, completion):
                verdicts.append(self._ask(posed, request | {"code": code}, seconds))
                if verdicts[-1].outcome != "rejected":
                    break
        if not verdicts:
            return Verdict("rejected", ["no_code"], "extraction")
        verdict = verdicts[0] if verdicts[-1].outcome == "rejected" else verdicts[-1]
        return dataclasses.replace(verdict, seconds=time.perf_counter() - began)

    def check_all(
        self, pairs: Sequence[tuple[str, str]], progress: Callable[[], object] | None = None, **options: Any
    ) -> list[Verdict]:
        """Return the verdict on each (statement, completion), in order.

        Proofs of one statement share a worker if they can.
        """
        verdicts: dict[int, Verdict] = {}
        interrupted = threading.Event()

        def work(share: list[int]) -> None:
            self._thread.interrupted = interrupted
            for place in share:
                verdicts[place] = self.check(*pairs[place], **options)
                if interrupted.is_set():
                    return
                if progress is not None:
                    progress()

        try:
            in_threads(work, shares_of(pairs, self.workers), self.workers)
        except BaseException:
            with self._lock:  # end this call's proofs, and stay open for the next call
                interrupted.set()
                for worker in [worker for worker, event in self._busy.items() if event is interrupted]:
                    worker.kill()
            raise
        return [verdicts[place] for place in range(len(pairs))]

    def _ask(self, posed: Statement, request: dict[str, Any], seconds: float) -> Verdict:
        code = request["code"]
        watchdog = 4 * seconds + 2 * _STATEMENT_SECONDS + _SEARCH_SECONDS * ("exact?" in code or "apply?" in code)
        try:
            with self._worker(posed) as worker:
                answer = worker.ask(request, watchdog)
        except WorkerLost as lost:
            if lost.reason in ("time_limit", "memory_limit"):
                return Verdict(
                    "timeout" if lost.reason == "time_limit" else "rejected", [lost.reason], "audit", code=code
                )
            return Verdict(
                "error", [lost.reason], "statement" if lost.reason == "bad_statement" else "worker", str(lost)
            )
        why = answer["refusal"] or {}
        reasons = [why["code"]] if why else []
        return Verdict(
            answer["outcome"], reasons, answer["stage"] or None, why.get("detail", ""), answer["messages"], code
        )

    @contextlib.contextmanager
    def _worker(self, posed: Statement) -> Iterator[Worker]:
        interrupted = getattr(self._thread, "interrupted", None)
        with self._lock:
            if self.is_closed or (interrupted and interrupted.is_set()):
                raise WorkerLost(
                    "worker_died", "the verifier is closed" if self.is_closed else "the check was interrupted"
                )
            worker = self._take(posed)
            self._busy[worker] = interrupted
        try:
            yield worker
        except BaseException:
            worker.close()  # otherwise the next request would receive this one's answer
            raise
        finally:
            with self._lock:
                del self._busy[worker]
                if worker.is_alive and not self.is_closed:
                    self._idle.append(worker)
                else:
                    worker.close()

    def _take(self, posed: Statement) -> Worker:
        for dead in [worker for worker in self._idle if not worker.is_alive]:
            self._idle.remove(dead)
            dead.close()
        if fitting := [worker for worker in self._idle if worker.imports == posed.imports]:
            worker = max(reversed(fitting), key=lambda worker: worker.last_statement == posed.text)
            self._idle.remove(worker)
            return worker
        most = self.workers + _SPARE_WORKERS
        while self._idle and (len(self._idle) + len(self._busy) >= most or free_mib() < self._needed_mib):
            self._idle.pop(0).close()
        return Worker(self.launcher, self._program, posed.imports)
