"""Workers as actors on a Ray cluster that someone else runs."""

import contextlib
import logging
import os
import queue
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from vouchrl.core.errors import Fault, InputError, PermanentFault, VouchError, described, one_line
from vouchrl.core.extras import require_extra
from vouchrl.core.retry import DEFAULT_RETRIES, retrying
from vouchrl.grading.process import ProcessGrader

START_SECONDS = 300.0
"""How long to wait for the cluster to schedule a worker, and for the worker to load."""

_CONNECT_SECONDS = 10.0


def _connected(address: str) -> Any:
    require_extra("ray")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    if ray.is_initialized():
        return ray
    if address != "auto":
        try:
            parts = urlsplit(address if "://" in address else f"//{address}")
            if not (parts.hostname and parts.port):
                raise ValueError
        except ValueError as error:
            raise InputError(f"{one_line(address, 80)!r} is not Ray's address; write HOST:PORT, or auto") from error
        try:
            socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
        except OSError as error:  # Ray itself would try for many minutes
            raise Fault(f"cannot reach Ray at {address}: {one_line(error)}") from error
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError) as error:
        raise Fault(f"cannot connect to Ray at {address}: {one_line(error, 200)}") from error
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray installs its own handler, which exits at once
    return ray


class _Host:
    """The actor that holds one worker. It returns our errors as values, since Ray wraps exceptions that are raised."""

    def start(self, make: Callable[[], Any]) -> Any:
        try:
            self._member = make()
        except VouchError as error:
            return error
        return self._member.as_json() if hasattr(self._member, "as_json") else None

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._member, method)(*arguments)
        except VouchError as error:
            return error


class RayWorkers:
    """`Workers` that are Ray actors, spread over the nodes. Each holds the result of `make()`, and reserves `cpus`.

    `about` is the `as_json()` of the first worker to start. A worker that describes itself differently is refused.
    """

    def __init__(self, address: str, make: Callable[[], Any], size: int, cpus: float = 1.0) -> None:
        self._ray, self._make, self.size = _connected(address), make, size
        self._kind = self._ray.remote(_Host).options(num_cpus=cpus, scheduling_strategy="SPREAD")
        self._actors: set[Any] = set()
        self._idle = queue.SimpleQueue[tuple[Any, Any]]()
        self._busy: set[Any] = set()
        self._is_closed = False
        for _ in range(size):
            self._start()
        try:
            actor, self.about = retrying(self._take, DEFAULT_RETRIES)
        except BaseException:
            self.close()
            raise
        self._idle.put((actor, self.about))

    def _start(self) -> None:
        """Start an actor without waiting for it. It joins the idle queue when ready, and the others work meanwhile."""
        self._actors.add(actor := self._kind.remote())
        ready = actor.start.remote(self._make).future()
        ready.add_done_callback(lambda done: self._idle.put((actor, done.exception() or done.result())))

    def _replace(self, actor: Any) -> None:
        self._actors.discard(actor)
        if not self._is_closed:
            self._ray.kill(actor)
            self._start()

    def _take(self) -> tuple[Any, Any]:
        while True:
            try:
                actor, about = self._idle.get(timeout=START_SECONDS)
                break
            except queue.Empty:
                if not self._busy:
                    raise PermanentFault(
                        f"Ray had no worker ready in {START_SECONDS:g} s; has it a free CPU?"
                    ) from None
        if isinstance(about, InputError):
            self._idle.put((actor, about))
            raise InputError(f"on a Ray node: {about}")
        if isinstance(about, BaseException):
            self._replace(actor)
            raise Fault(f"a Ray worker did not start: {described(about)[-300:]}")
        return actor, about

    def call(self, method: str, *arguments: Any) -> Any:
        actor, about = self._take()
        if about != self.about:
            self._idle.put((actor, about))
            raise InputError(f"Ray's nodes differ: one has {one_line(str(about), 200)}")
        self._busy.add(actor)
        try:
            result = self._ray.get(actor.call.remote(method, *arguments))
        except self._ray.exceptions.RayError as error:
            self._replace(actor)
            cause = (
                described(error.cause) if isinstance(error, self._ray.exceptions.RayTaskError) else type(error).__name__
            )
            raise Fault(f"a Ray worker was lost ({cause})") from error
        finally:
            self._busy.remove(actor)
        self._idle.put((actor, about))
        if isinstance(result, VouchError):
            raise result
        return result

    def close(self) -> None:
        self._is_closed = True
        for _ in range(self.size):  # wake the threads that are waiting for a worker
            self._idle.put((None, InputError("the workers are closed")))
        while self._actors:
            with contextlib.suppress(KeyError):
                self._ray.kill(self._actors.pop())


def grader_from(source: str, name: str, files: Mapping[str, bytes], timeout: float) -> ProcessGrader:
    """Open a grader on a Ray node.

    If the node lacks identical source files, they are written to a temporary folder, without any data files that were
    beside them.
    """
    folder = Path(source).parent
    if not all((folder / file).is_file() and (folder / file).read_bytes() == data for file, data in files.items()):
        folder = Path(tempfile.mkdtemp(prefix="vouchrl-grader-"))
        for file, data in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(data)
        source = str(folder / Path(source).name)
    return ProcessGrader(source, name, timeout=timeout, retries=0)
