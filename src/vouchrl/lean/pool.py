"""The verifier: a pool of warm workers, each reused for statements that have the same imports."""

import contextlib
import copy
import dataclasses
import functools
import logging
import math
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from vouchrl.ceiling import Case
from vouchrl.ceiling.judging import Outcome
from vouchrl.core.errors import InputError, require_positive
from vouchrl.core.limits import PROOF_HEARTBEATS, PROOF_MIB, PROOF_SECONDS
from vouchrl.grading.pool import in_threads
from vouchrl.lean.admission import admitted_path
from vouchrl.lean.attempts import verdict_on
from vouchrl.lean.installer import build_folder, sources_sha256
from vouchrl.lean.process import WorkerLost
from vouchrl.lean.rules import Rules, rules_of
from vouchrl.lean.sandbox import Launcher
from vouchrl.lean.source import Statement, blanked
from vouchrl.lean.toolchain import find_toolchain
from vouchrl.lean.verdict import Verdict
from vouchrl.lean.workers import PortableWorker, Worker

NO_SANDBOX_VARIABLE = "VOUCHRL_LEAN_NO_SANDBOX"

_STATEMENT_SECONDS = 60.0
_SEARCH_SECONDS = 300.0  # for a worker to index the library, at the first `exact?`
_SPARE_WORKERS = 2  # extra idle workers to keep, for other sets of imports than those in use
_WORKER_MIB = {False: 512, True: 4096}  # with Lean's own library, and with a project's, which may be Mathlib
_OUTCOMES: dict[str | None, Outcome] = {
    None: "accepted",
    "time_limit": "timeout",
    "heartbeat_limit": "timeout",
    "worker_died": "error",
    "bad_statement": "error",
}

Pair = tuple[str, str | None]
"""A statement and a completion. Without a completion, the statement is checked alone."""

log = logging.getLogger(__name__)


def free_mib() -> float:
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # a container's own limit
        group = Path("/sys/fs/cgroup")
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((group / "memory.max").read_text()) - int(used))
    return free / 2**20


def shares_of(pairs: Sequence[Pair], workers: int) -> list[list[int]]:
    """Split the indices of `pairs` into shares of one statement each, ordered so that equal imports are adjacent."""
    groups = defaultdict[str, list[int]](list)
    for place, (statement, _) in enumerate(pairs):
        groups[statement].append(place)
    by_imports = sorted(groups, key=lambda statement: Statement.of(statement[:2000]).imports)
    size = max(1, min(16, len(pairs) // workers))
    return [groups[key][first : first + size] for key in by_imports for first in range(0, len(groups[key]), size)]


def _asks_kernel(code: str) -> bool:
    """Whether a tactic may go on according to the kernel's answer, as in `first | decide +kernel | simp`."""
    return "kernel" in code and "kernel" in blanked(code)


class Verifier:
    """Checks proofs, from any number of threads. Close it when done.

    Args:
        project: a lake project, whose toolchain and libraries are used. By default `VOUCHRL_LEAN_PROJECT`, or none.
        workers: how many proofs are checked at once. By default as many as cores and free memory allow.
        timeout: seconds for a proof.
        memory_mib: what a proof may take, beyond what its imports do.
        sandbox: False goes without bubblewrap.
        fresh_forks: a new fork for each proof, and not only after one that has failed, grown or had code of its own.
        allow: what is refused by default: any of "statement_axioms", "native_decide" and "restated_answers".
        literal_answers: an answer hole takes only numerals, fractions, truth values, and collections of them.
        max_heartbeats: the most that a file may set `maxHeartbeats` to. 0 lets it set any.
        portable: use the portable path even if the fast worker is admitted.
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
        allow: str | Iterable[str] = (),
        literal_answers: bool = False,
        max_heartbeats: int = PROOF_HEARTBEATS,
        portable: bool = False,
    ) -> None:
        require_positive(timeout=timeout, memory_mib=memory_mib, workers=1 if workers is None else workers)
        if timeout > 86_400 or memory_mib > 2**24:
            raise InputError("--timeout may be a day at most, and --memory-mib 16,777,216")
        if not 0 <= max_heartbeats <= 10**12:
            raise InputError("--max-heartbeats must be from 0, which is no cap, to 10^12")
        self.rules, self.max_heartbeats = Rules.of(allow, literal_answers), int(max_heartbeats)
        self.toolchain = find_toolchain(project)
        self._programs = build_folder(self.toolchain)
        sandbox = sandbox and os.environ.get(NO_SANDBOX_VARIABLE) != "1"
        self.launcher = Launcher.of(self.toolchain, [self._programs], sandbox)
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
        self.path = admitted_path(self.toolchain, portable, self._try_path)
        """Either "fast" or "portable"."""

    def _try_path(self, path: str, cases: list[Case]) -> list[Verdict]:
        """Check the cases that admit `path`, under the default limits whatever this verifier's are."""

        def check(case: Case) -> Verdict:
            return self.check(
                case.columns["statement"], case.completion, timeout=PROOF_SECONDS, memory_mib=PROOF_MIB,
                gate=case.columns.get("gate") is not False, rules=rules_of(case),
            )  # fmt: skip

        self.path, own_cap, self.max_heartbeats = path, self.max_heartbeats, PROOF_HEARTBEATS
        try:
            return in_threads(check, cases, self.workers)
        except BaseException:
            self.close()
            raise
        finally:
            self.max_heartbeats = own_cap
            self.end_idle_workers()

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
        how = {"path": self.path, "worker": sources_sha256(), "sandbox": bool(self.launcher.prefix)}
        return {
            **self.toolchain.as_json(),
            **how,
            **limits,
            "max_heartbeats": self.max_heartbeats,
            **self.rules.as_json(),
        }

    def live_workers(self) -> list[Worker]:
        with self._lock:
            return [*self._idle, *self._busy]

    def check(
        self,
        statement: str,
        completion: str | None,
        *,
        timeout: float | None = None,
        memory_mib: int | None = None,
        gate: bool = True,
        audit: bool = True,
        rules: Rules | None = None,
    ) -> Verdict:
        """The verdict on `completion` as a proof of `statement`, or for None on the statement alone.

        `gate` and `audit` are off only in ablations, and `rules` are for cases that bring their own.
        """
        seconds = timeout or self.timeout
        limits = {"milliseconds": math.ceil(1000 * seconds), "mebibytes": int(memory_mib or self.memory_mib)}
        request = {
            "limits": limits | {"heartbeats": self.max_heartbeats},
            "statementMilliseconds": int(1000 * _STATEMENT_SECONDS),
            "rules": (rules or self.rules).for_worker(),
            "gate": gate,
            "audit": audit,
            "freshFork": self._fresh_forks,
        }
        with self._turns:
            began = time.perf_counter()
            verdict = verdict_on(statement, completion, functools.partial(self._ask, request, seconds))
        return dataclasses.replace(verdict, seconds=time.perf_counter() - began)

    def check_all(
        self, pairs: Sequence[Pair], progress: Callable[[], object] | None = None, **options: Any
    ) -> list[Verdict]:
        """Return the verdict on each (statement, completion), in order.

        Proofs of one statement share a worker if they can, and a pair that is repeated is checked once.
        """
        counts, verdicts = Counter((statement, text) for statement, text in pairs), dict[Pair, Verdict]()
        distinct, interrupted = list(counts), threading.Event()

        def work(share: list[int]) -> None:
            self._thread.interrupted = interrupted
            for pair in (distinct[place] for place in share):
                verdicts[pair] = self.check(*pair, **options)
                if interrupted.is_set():
                    return
                for _ in range(counts[pair]):
                    if progress is not None:
                        progress()

        try:
            in_threads(work, shares_of(distinct, self.workers), self.workers)
        except BaseException:
            with self._lock:  # end this call's proofs, and stay open for the next call
                interrupted.set()
                for worker in [worker for worker, event in self._busy.items() if event is interrupted]:
                    worker.kill()
            raise
        return [verdicts[statement, text] for statement, text in pairs]

    def _ask(self, request: dict[str, Any], seconds: float, posed: Statement, code: str | None) -> Verdict:
        request = request | {"statement": posed.text, "definitions": posed.is_definition}
        request |= {"code": code, "asksKernel": code is not None and _asks_kernel(code)}
        code = code or ""
        watchdog = 6 * seconds + 2 * _STATEMENT_SECONDS + _SEARCH_SECONDS * ("exact?" in code or "apply?" in code)
        try:
            with self._worker(posed) as worker:
                answer = worker.ask(request, watchdog)
        except WorkerLost as lost:
            stage = {"bad_statement": "statement", "worker_died": "worker"}.get(lost.reason, "audit")
            return Verdict(_OUTCOMES.get(lost.reason, "rejected"), [lost.reason], stage, str(lost), code=code)
        report, why = answer["report"], answer["report"]["refusal"] or {}
        outcome, reasons = _OUTCOMES.get(why.get("code"), "rejected"), [why["code"]] if why else []
        messages, code = copy.deepcopy(report["messages"]), posed.text if report["stage"] == "statement" else code
        return Verdict(
            outcome, reasons, report["stage"] or None, why.get("detail", ""), messages, code, axioms=[*answer["axioms"]]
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
        kind = Worker if self.path == "fast" else PortableWorker
        return kind(self.launcher, self._programs / self.path, posed.imports)
