"""Telling the user what an audit is doing, however long one call of a grader or a server takes."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS = 5.0

log = logging.getLogger(__name__)


@contextmanager
def showing_progress(status: Callable[[], str]) -> Iterator[None]:
    """Log `status` every few seconds until the block ends."""
    began, ended = time.monotonic(), threading.Event()

    def report() -> None:
        while not ended.wait(_SECONDS):
            log.info("audit, %.0f s: %s", time.monotonic() - began, status())

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
