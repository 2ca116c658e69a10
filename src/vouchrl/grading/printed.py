"""Collecting what graders print, so that it goes to a log and not over the progress bar."""

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from vouchrl.core.secrets import scrubbed_message

_MOST_AT_ONCE = 2**24


class Printed:
    """Graders' processes write to `file`, which exists before the run's folder does. Close it when done."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._moved = 0

    def move_to(self, log: Path) -> bool:
        """Append all that is new to `log`, without secrets. Returns whether that began the log."""
        is_new = not log.exists()
        for text in self._new():
            with log.open("a", encoding="utf-8") as file:
                file.write(text)
        return is_new and log.exists()

    def _new(self) -> Iterator[str]:
        while data := os.pread(self.file.fileno(), _MOST_AT_ONCE, self._moved):
            self._moved += len(data)
            yield scrubbed_message(data.decode(errors="replace"))

    def close(self) -> None:
        """What no log has taken goes to standard error, since it may say why the run could not begin."""
        sys.stderr.writelines(self._new())
        self.file.close()
