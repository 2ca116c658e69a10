"""Importing torch and TRL takes ten seconds, so launchers, ranks and `python -X preloaded` are forks of one import.

The process that was started stays as a stand-in. The fork gets its arguments, variables, folder, standard streams and
namespaces. Signals go on to the fork, and each ends when and as the other does. vouchrl itself is imported afresh.
"""

import contextlib
import ctypes
import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading

SERVERS = 2  # forks share their server's hash seed, and neighbouring ranks must not agree by that luck
PRELOADED = ["torch.distributed.run", "accelerate.commands.launch", "trl.trainer.grpo_trainer", "peft", "datasets"]
NAMESPACES = ["/proc/self/ns/net", "/proc/self/ns/mnt"]


@contextlib.contextmanager
def serving():
    """Each server imports at its first request, and ends when its standard input closes."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, contextlib.ExitStack() as stack:  # sockets need short paths
        for number in range(SERVERS):
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(f"{folder}/{number}")
                listener.listen()
                command = [sys.executable, "-u", __file__, str(listener.fileno())]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [listener.fileno()]}
                stack.enter_context(subprocess.Popen(command, start_new_session=True, **pipes))
        os.environ["TEST_FORK_SERVERS"] = folder
        yield


def remember_package_metadata():
    """Accelerate and TRL parse the same few packages' metadata again and again: a tenth of a small run."""
    from importlib import metadata

    parse = functools.cache(lambda path: metadata.Distribution.metadata.fget(metadata.PathDistribution(path)))
    metadata.PathDistribution.metadata = property(lambda self: parse(self._path))


def hand_over():
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(f"{os.environ['TEST_FORK_SERVERS']}/{int(os.environ.get('RANK', 0)) % SERVERS}")
    module = sys.orig_argv[-len(sys.argv)] if sys.argv[0] == "-m" else None
    request = json.dumps([module, sys.argv, sys.path, dict(os.environ)]).encode()
    socket.send_fds(server, [request], [0, 1, 2, *(os.open(path, os.O_RDONLY) for path in [".", *NAMESPACES])])
    fork = int(server.recv(32))
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(fork, number))
    if (code := int(server.recv(32))) < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def _next_request(listener):
    """Returns only in a fork."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while 0 not in select.select([0, listener], [], [])[0]:
        if "trl" not in sys.modules:
            remember_package_metadata()
            for name in PRELOADED:
                importlib.import_module(name)
            gc.freeze()
        connection = listener.accept()[0]
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    os._exit(0)


def _watch(fork, stand_in):
    def end_with_stand_in():
        with contextlib.suppress(OSError):
            stand_in.send(b"%d" % fork)
            hang_up.poll()
        os.killpg(0, signal.SIGKILL)

    hang_up = select.poll()
    hang_up.register(stand_in, select.POLLHUP)
    watcher = threading.Thread(target=end_with_stand_in)
    watcher.start()
    with contextlib.suppress(OSError):
        stand_in.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
    watcher.join()


def _become(stand_in):
    os.setsid()
    if fork := os.fork():
        _watch(fork, stand_in)
    request, descriptors, *_ = socket.recv_fds(stand_in, 2**20, 4 + len(NAMESPACES))
    stand_in.close()
    for number in (0, 1, 2):
        os.dup2(descriptors[number], number)
    for path, descriptor in zip(NAMESPACES, descriptors[4:], strict=True):
        if not os.path.sameopenfile(descriptor, os.open(path, os.O_RDONLY)):
            assert ctypes.CDLL(None).setns(descriptor, 0) == 0
    os.fchdir(descriptors[3])
    for descriptor in descriptors:
        os.close(descriptor)
    module, sys.argv, path, variables = json.loads(request)
    os.environ.clear()
    os.environ.update(variables)
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    sys.path[:] = [os.path.realpath("." if module else f"{sys.argv[0]}/.."), *path]
    if module:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.realpath(sys.argv[0]), run_name="__main__")


if __name__ == "__main__":
    _become(_next_request(socket.socket(fileno=int(sys.argv[1]))))
