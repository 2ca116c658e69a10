"""Keeping a process that a user's code has forked from going on as a second copy of ours."""

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def forks_end_here() -> Iterator[None]:
    """Only the process that entered the block leaves it. A child exits there, with the status that a script would."""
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
