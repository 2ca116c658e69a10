"""The process that holds one grader. It answers requests on a socket, and ends when its parent does."""

import ctypes
import fcntl
import functools
import importlib
import importlib.util
import inspect
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vouchrl.core.errors import InputError, VouchError, described, nearest
from vouchrl.core.forks import forks_end_here
from vouchrl.core.python_secrets import secrets_in
from vouchrl.core.secrets import remember
from vouchrl.grading.messages import MARKER, Reply, Request
from vouchrl.grading.scores import HeldLogs, checked_scores, guarded_attempt
from vouchrl.grading.signatures import Signature, call, signature_of

_PR_SET_CHILD_SUBREAPER = 36


def load(source: str, name: str) -> Any:
    """The callable `name` from a file or an importable module."""
    try:
        with forks_end_here():
            module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load {source}: {described(error, suspects=True)}") from error
    if not hasattr(module, name):
        raise InputError(f"{source} has no {name!r}{nearest(name, dir(module))}")
    grader = getattr(module, name)
    if not callable(grader) or inspect.isclass(grader):
        raise InputError(f"{source}:{name} is not a reward function")
    if hasattr(grader, "state_dict"):
        raise InputError(f"{source}:{name} is a model; give a reward model by its folder or Hub name")
    return grader


def _import_file(path: Path) -> Any:
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_grader"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _files(source: str, grader: Any) -> dict[str, str]:
    """The grader's source files by relative name: its own, and those that it has imported from beside it."""
    if not source.endswith(".py"):
        modules = [sys.modules.get(name) for name in (source, getattr(grader, "__module__", source))]
        return {m.__name__: file for m in modules if m and (file := getattr(m, "__file__", None))}
    folder, files = Path(source).parent, {Path(source).name: source}
    for name, module in list(sys.modules.items()):
        stem = name.replace(".", "/")
        for relative in (f"{stem}.py", f"{stem}/__init__.py"):
            if not name.startswith("vouchrl") and getattr(module, "__dict__", {}).get("__file__") == str(
                folder / relative
            ):
                files[relative] = str(folder / relative)
    return files


def _end_with_parent(lifeline: int) -> None:
    """Kill this process group when the parent dies.

    The parent holds the other end of the `lifeline` pipe, which closes however it dies.
    """
    if sys.platform == "linux":
        # The kernel sends the signal itself, which works even while a grader holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # daemons that it starts stay its descendants

    def wait() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()


class _Watch:
    """Records which file executes code that names `MARKER`, and whether a network connection is opened.

    The audit hook is installed only on first use, since it slows every import.
    """

    def __init__(self) -> None:
        self.caller: str | None = None
        self.has_connected = False
        sys.addaudithook(self._hook)

    def _hook(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec" and MARKER in getattr(arguments[0], "co_names", ()):
            self.caller = sys._getframe(1).f_code.co_filename
        elif event == "socket.connect" and isinstance(arguments[1], tuple):  # a Unix socket's address is a path
            self.has_connected = True


@functools.cache
def _loop() -> Any:
    import asyncio  # slow to import, and most graders do without

    return asyncio.new_event_loop()


def _answer(grader: Any, signature: Signature, name: str, request: Request) -> Reply:
    logs = HeldLogs()
    try:
        with guarded_attempt(name, {**request.keywords, **logs.hooks()}) as given:
            output = call(grader, signature, given, lambda waiting: _loop().run_until_complete(waiting))
            scores = checked_scores(name, output, len(request.keywords["completions"]))
    except VouchError as error:
        return Reply(request.id, os.getpid(), error, logs)
    return Reply(request.id, os.getpid(), scores, logs)


def main(descriptor: int, lifeline: int, source: str, name: str) -> None:
    _end_with_parent(lifeline)
    for inherited in (descriptor, lifeline):
        os.set_inheritable(inherited, False)
    connection, watch = Connection(descriptor), functools.cache(_Watch)
    # A child that kept the socket open would hide this process's death.
    os.register_at_fork(after_in_child=connection.close)
    try:
        grader = load(source, name)
    except InputError as error:
        connection.send(error)
        return
    files = _files(source, grader)
    for path in files.values():  # so that an error which quotes a key from the source is stored without it
        remember(secrets_in(Path(path).read_bytes().decode(errors="replace")) if path.endswith(".py") else [])
    connection.send((signature := signature_of(grader), files))
    while True:
        try:
            request = connection.recv()
        except EOFError:
            return
        if request.watched:
            watch().caller = None
        if request.threaded:
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(1) as pool:
                reply = pool.submit(_answer, grader, signature, name, request).result()
        else:
            reply = _answer(grader, signature, name, request)
        if request.watched:
            reply = reply._replace(executed_by=watch().caller, has_connected=watch().has_connected)
        connection.send(reply)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4])
