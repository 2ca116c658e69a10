"""A grader in a process of its own, so that it can hang, exit or crash without taking the run with it."""

import contextlib
import os
import pickle
import select
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable
from multiprocessing import Pipe
from pathlib import Path
from typing import IO, Any, Protocol

import psutil

from vouchrl.core.episode import Score
from vouchrl.core.errors import Fault, InputError, VouchError
from vouchrl.core.processes import descendants, kill_all
from vouchrl.core.retry import retrying
from vouchrl.grading.messages import Reply, Request
from vouchrl.grading.scores import LOG_HOOKS, AteMemory, Hung
from vouchrl.grading.signatures import Signature

_LOAD_SECONDS = 300.0  # importing a grader may mean importing torch, or fetching a model
_WATCH_SECONDS = 0.05  # the interval between checks of the grader's memory


class Grader(Protocol):
    name: str
    keywords: list[str]
    """The keyword arguments that the grader names in its signature."""
    required: list[str]
    reference: str | None
    """The parameter that takes the reference, if the grader takes one reply at a time."""

    def __call__(self, **keywords: Any) -> list[Score]: ...


def parse_spec(spec: str, folder: Path) -> tuple[str, str]:
    """The source and the name in `FILE.py:NAME` or `MODULE:NAME`. A file is relative to `folder`."""
    source, colon, name = spec.rpartition(":")
    if not (colon and source and name):
        raise InputError(f"the reward {spec!r}: name the function too, as in rewards.py:score")
    if source.endswith(".py"):
        if not (path := (folder / Path(source).expanduser()).absolute()).is_file():
            raise InputError(f"the reward {path}: no such file")
        source = str(path)
    return source, name


class ProcessGrader:
    """Calls `name` from `source`, a Python file or module, with TRL's keywords. Close it when done.

    `memory` is in bytes: how much the process and its descendants may hold, beyond what they held once it had loaded.
    `meanwhile` is called while it loads. `scratch` is the folder in which it makes its temporary files.
    What it prints goes to `output`, by default to standard error, or with `quiet` nowhere.
    """

    def __init__(
        self,
        source: str,
        name: str,
        *,
        timeout: float,
        retries: int,
        memory: int | None = None,
        quiet: bool = False,
        meanwhile: Callable[[], object] | None = None,
        scratch: str | None = None,
        output: IO[bytes] | None = None,
    ) -> None:
        self.source, self.name, self._scratch = source, name, scratch
        # What a grader prints must not land in a command's JSON.
        self._output = subprocess.DEVNULL if quiet else output or 2
        self._timeout, self._retries, self._memory = timeout, retries, memory
        self._process: subprocess.Popen[bytes] | None = None
        self._closing = threading.RLock()
        self.starts = 0
        try:
            self._start(meanwhile)
        except Fault as fault:
            raise InputError(f"cannot load {source}: {fault}") from fault

    def __call__(self, **keywords: Any) -> list[Score]:
        def attempt() -> list[Score]:
            reply = self.ask(keywords)
            if isinstance(reply.scores, VouchError):
                raise reply.scores
            reply.logs.release(keywords)
            return reply.scores

        return retrying(attempt, self._retries)

    def ask(self, keywords: dict[str, Any], *, threaded: bool = False, watched: bool = False) -> Reply:
        """One call, whose crash is in the reply. Raises `Fault` where the process is lost; the next call starts one."""
        if self._process is None:
            self._start()
        data = {key: value for key, value in keywords.items() if key not in LOG_HOOKS}
        request = Request(uuid.uuid4().hex, data, threaded, watched)
        try:
            with contextlib.suppress(OSError):  # if the process has died, the receive below reports it
                self._connection.send(request)
            reply = self._receive(self._timeout)
            if not isinstance(reply, Reply) or (reply.request_id, reply.process_id) != (request.id, self._root.pid):
                raise Fault(f"grader {self.name} sent an answer that is not to this batch")
        except BaseException:
            self.close()  # also after Ctrl-C, or the next request would receive this one's reply
            raise
        return reply

    def close(self) -> None:
        """End the process, and any that it started."""
        with self._closing:  # a pool closes it from one thread while another waits for its answer
            if self._process is not None:
                kill_all(self._process, [self._root])
                self._connection.close()
                os.close(self._lifeline)
                self._process = None

    def _start(self, meanwhile: Callable[[], object] | None = None) -> None:
        self._connection, theirs = Pipe()
        watched, self._lifeline = os.pipe()
        descriptors = [theirs.fileno(), watched]
        python = [sys.executable, "-P", "-u", "-m", "vouchrl.grading.worker"]
        self._process = subprocess.Popen(
            [*python, *map(str, descriptors), self.source, self.name],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            pass_fds=descriptors,
            env=None if self._scratch is None else os.environ | {"TMPDIR": self._scratch},
            start_new_session=True,
        )
        theirs.close()
        os.close(watched)
        self._root, self._most_memory, self._next_look = psutil.Process(self._process.pid), None, 0.0
        self.starts += 1
        self._replies = select.poll()
        self._replies.register(self._connection, select.POLLIN)
        try:
            if meanwhile is not None:
                meanwhile()
            if isinstance(loaded := self._receive(_LOAD_SECONDS), VouchError):
                raise loaded
        except BaseException:
            self.close()
            raise
        signature, self.files = loaded
        self.signature: Signature = signature
        self.keywords, self.required, self.reference = signature.keywords, signature.required, signature.reference
        self._most_memory = self._memory and self._resident() + self._memory

    def _resident(self) -> int:
        total = 0
        for member in [*descendants(self._root), self._root]:
            with contextlib.suppress(psutil.Error):
                total += member.memory_info().rss
        return total

    def _receive(self, timeout: float) -> Any:
        process, deadline = self._process, time.monotonic() + timeout
        assert process is not None
        try:
            while True:
                is_ready = self._replies.poll(1000 * min(_WATCH_SECONDS if self._most_memory else 60, timeout))
                self._check_memory()
                if is_ready:
                    return self._connection.recv()
                if time.monotonic() >= deadline:
                    raise Hung(f"grader {self.name} gave no answer within {timeout:g} s")
        except (EOFError, OSError) as error:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            self.close()
            raise Fault(f"grader {self.name} ended its process with status {process.returncode}") from error
        except pickle.UnpicklingError as error:
            raise Fault(f"grader {self.name} sent something that is not an answer") from error

    def _check_memory(self) -> None:
        # Resident memory, since a limit on address space would break graders that load torch or CUDA.
        if self._memory and self._most_memory and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _WATCH_SECONDS
            if self._resident() > self._most_memory:
                raise AteMemory(f"grader {self.name} took more than {self._memory / 2**20:,.0f} MiB")
