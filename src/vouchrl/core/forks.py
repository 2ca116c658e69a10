"""Stopping a child that user code has forked from running on as a second copy of our process."""

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def forks_end_here() -> Iterator[None]:
    """Make any child forked inside the block exit at its end, with the status that a script would have."""
    process, status = os.getpid(), 0
    try:
        yield
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        raise
    except BaseException:
        status = 1
        raise
    finally:
        if os.getpid() != process:
            with contextlib.suppress(Exception):
                sys.stdout.flush()
            os._exit(status & 0xFF)
