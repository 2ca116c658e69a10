"""Holding SIGTERM and Ctrl-C back until the step has ended and been sealed."""

import logging
import signal
import threading
from types import TracebackType
from typing import Any, Self

from vouchrl.core import retry

log = logging.getLogger(__name__)


class StopSignals:
    """Within the block the first signal only sets `received`. A second Ctrl-C interrupts as usual."""

    def __init__(self) -> None:
        self.received = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._hold) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        retry.stopping.clear()
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _hold(self, number: int, frame: object) -> None:
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or number
        retry.stopping.set()
        log.warning("%s: stopping after this step; Ctrl-C stops at once", signal.Signals(number).name)
