"""One worker: a process that has imported one set of modules, and answers one request at a time."""

import contextlib
import json
import os
import signal
import socket
import subprocess
from pathlib import Path
from typing import Any

import psutil

from vouchrl.lean.sandbox import Launcher

IMPORT_SECONDS = 600.0

_OWN_LIMITS = {101: "time_limit", 102: "memory_limit"}  # the worker's exit statuses when the audit exceeds a limit


class WorkerLost(Exception):
    """The worker gave no answer, and has been ended."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class Worker:
    """A worker process. It exits by itself when this process does, since its socket closes."""

    def __init__(self, launcher: Launcher, program: Path, imports: tuple[str, ...]) -> None:
        self.imports, self.last_statement, self._is_ready = imports, "", False
        self._requests = 0
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*launcher.prefix, program, *imports],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                env=launcher.environment,
                start_new_session=True,
            )
        self._lines, self._is_sandboxed = self._socket.makefile("rb"), bool(launcher.prefix)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def process(self) -> psutil.Process:
        """The worker itself, and not the sandbox round it."""
        outer = psutil.Process(self._process.pid)
        return next(iter(outer.children()), outer) if self._is_sandboxed else outer

    def wait_until_ready(self) -> None:
        if not self._is_ready:
            if failure := self._read(IMPORT_SECONDS).get("failure"):
                self.close()
                raise WorkerLost("bad_statement", f"its imports do not load: {failure.splitlines()[0]}")
            self._is_ready = True

    def ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        """Send a request and wait up to `seconds` for the answer.

        That is only a watchdog: the worker itself enforces the limits in the request.
        """
        self.wait_until_ready()
        self.last_statement, self._requests = request["statement"], self._requests + 1
        request = {**request, "id": self._requests}
        with contextlib.suppress(OSError):  # if the worker has died, the read below reports it
            self._socket.sendall(json.dumps(request, ensure_ascii=False).encode(errors="replace") + b"\n")
        if (answer := self._read(seconds)).get("id") != request["id"]:
            self.close()
            raise WorkerLost("worker_died", "the worker's answer is not to this proof")
        return answer

    def _read(self, seconds: float) -> dict[str, Any]:
        try:
            self._socket.settimeout(seconds)
            return dict(json.loads(self._lines.readline()))
        except TimeoutError as error:
            self.close()
            raise WorkerLost("worker_died", f"the worker gave no answer within {seconds:g} s") from error
        except (OSError, ValueError) as error:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.close()
            if reason := _OWN_LIMITS.get(self._process.returncode):
                raise WorkerLost(reason, "") from error
            raise WorkerLost("worker_died", f"the worker ended with status {self._process.returncode}") from error

    def kill(self) -> None:
        """Kill the worker, from any thread. The thread that is waiting for its answer then closes it."""
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._lines.close()
        self._socket.close()
