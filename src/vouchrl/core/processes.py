"""Killing a process together with all its descendants."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterable

import psutil


def descendants(root: psutil.Process) -> list[psutil.Process]:
    try:
        return root.children(recursive=True)
    except psutil.Error:
        return []


def kill_all(leader: subprocess.Popen[bytes], known: Iterable[psutil.Process]) -> None:
    """Kill the group that `leader` leads, the `known` processes, and their descendants in any group."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, signal.SIGSTOP)  # freeze the group, so that no member starts a new process meanwhile
    for member in {member for root in known for member in (*descendants(root), root)}:
        with contextlib.suppress(psutil.Error):
            member.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()
