"""A Lean process that has imported one set of modules, and the messages that pass to and from it."""

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from vouchrl.lean.sandbox import Launcher

IMPORT_SECONDS = 600.0

_OWN_LIMITS = {101: "time_limit", 102: "memory_limit"}  # the fast worker's exit statuses when its audit passes a limit
_LARGEST_MESSAGE = 2**28
_LOOK_SECONDS = 0.05

Message = dict[str, Any]


class WorkerLost(Exception):
    """The process gave no answer, and has been ended."""

    def __init__(self, reason: str, detail: str, status: int | None = None) -> None:
        super().__init__(detail)
        self.reason, self.status = reason, status

    @property
    def was_killed(self) -> bool:
        """Whether a signal from outside ended it, which bubblewrap reports as a shell does."""
        return any(self.status in (-sent, 128 + sent) for sent in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT))


class LeanProcess:
    """A message is a line of JSON, and then as many bytes as its `size` says, if it has one."""

    def __init__(
        self,
        launcher: Launcher,
        command: Sequence[str | Path],
        variables: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*launcher.prefix, *command],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                env={**launcher.environment, **(variables or {})},
                start_new_session=True,
                pass_fds=descriptors,
            )
        self._received, self._is_sandboxed, self._is_ready = bytearray(), bool(launcher.prefix), False

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def process(self) -> psutil.Process:
        """Lean itself, and not the sandbox round it."""
        outer = psutil.Process(self._process.pid)
        return next(iter(outer.children()), outer) if self._is_sandboxed else outer

    def wait_until_ready(self) -> None:
        if not self._is_ready:
            if failure := self.receive(IMPORT_SECONDS)[0].get("failure"):
                self.close()
                raise WorkerLost("bad_statement", f"its imports do not load: {failure.splitlines()[0]}")
            self._is_ready = True

    def send(self, message: Message, content: bytes = b"") -> None:
        with contextlib.suppress(OSError):  # if the process has died, `receive` reports it
            self._socket.settimeout(IMPORT_SECONDS)
            self._socket.sendall(json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n" + content)

    def receive(self, seconds: float, mebibytes: int | None = None) -> tuple[Message, bytes]:
        """The next message. With `mebibytes` both are a proof's limits, and otherwise `seconds` is only a watchdog."""
        try:
            return self._receive(seconds, mebibytes)
        except WorkerLost:
            self.close()
            raise
        except (OSError, ValueError, TypeError, RecursionError, psutil.Error) as error:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            status = self._process.returncode
            self.close()
            if reason := _OWN_LIMITS.get(status):
                raise WorkerLost(reason, "") from error
            detail = "the worker's answer is malformed" if status is None else f"the worker ended with status {status}"
            raise WorkerLost("worker_died", detail, status) from error

    def _receive(self, seconds: float, mebibytes: int | None) -> tuple[Message, bytes]:
        deadline, watched = time.monotonic() + seconds, None if mebibytes is None else self.process
        most_bytes = math.inf if watched is None else _own_bytes(watched) + (mebibytes or 0) * 2**20
        self._socket.settimeout(seconds if watched is None else _LOOK_SECONDS)

        def read_more() -> None:
            if time.monotonic() >= deadline:
                reason = "worker_died" if watched is None else "time_limit"
                raise WorkerLost(reason, f"the worker gave no answer within {seconds:g} s" * (watched is None))
            if watched and _own_bytes(watched) > most_bytes:
                raise WorkerLost("memory_limit", "")
            with contextlib.suppress(TimeoutError):
                if not (part := self._socket.recv(2**20)) or len(self._received) > _LARGEST_MESSAGE:
                    raise ValueError("the message is cut off or too long")
                self._received += part

        while (end := self._received.find(b"\n") + 1) == 0:
            read_more()
        message = dict(json.loads(self._received[:end]))
        while len(self._received) < (whole := end + max(0, message.get("size", 0))):
            read_more()
        content, self._received = bytes(self._received[end:whole]), self._received[whole:]
        return message, content

    def kill(self) -> None:
        """Kill the process, from any thread. The thread that is waiting for its answer then closes it."""
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._socket.close()


def _own_bytes(process: psutil.Process) -> int:
    """Resident memory that no file backs."""
    memory = process.memory_info()
    return int(memory.rss - memory.shared)
