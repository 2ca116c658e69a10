"""Retrying after a fault, a bounded number of times."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from vouchrl.core.errors import Fault, PermanentFault

T = TypeVar("T")

DEFAULT_RETRIES = 2
FIRST_PAUSE = 0.5  # seconds; each pause is twice the one before

log = logging.getLogger(__name__)

stopping = threading.Event()
"""Set once a run has been told to stop. Long waits then end early, which leaves time to seal a checkpoint."""

_watchers: list[Callable[[Fault], None]] = []


@contextmanager
def watching(watcher: Callable[[Fault], None]) -> Iterator[None]:
    """Within the block, tell `watcher` of each fault that is tried again."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def report(fault: Fault, remedy: str) -> None:
    """Log a fault that the run is recovering from, and tell the watchers."""
    log.warning("%s; %s", fault, remedy)
    for watcher in _watchers:
        watcher(fault)


def pause_or_raise(fault: Fault, failures: int, retries: int) -> float:
    """Return the seconds to wait after `failures` failed attempts, or raise if there is to be no further attempt."""
    if isinstance(fault, PermanentFault):
        raise fault
    if failures > retries:
        raise Fault(f"{fault} (tried {failures} time{'s' * (failures > 1)})") from fault
    report(fault, "trying again")
    return FIRST_PAUSE * 2.0 ** min(failures - 1, 6)


def retrying(attempt: Callable[[], T], retries: int) -> T:
    failures = 0
    while True:
        try:
            return attempt()
        except Fault as fault:
            failures += 1
            time.sleep(pause_or_raise(fault, failures, retries))
