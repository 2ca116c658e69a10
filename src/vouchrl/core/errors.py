"""Our errors. Each carries the exit code that the command line gives for it."""

import difflib
from collections.abc import Iterable

from vouchrl.core.secrets import scrubbed_message

MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)
"""The exceptions that code raises when it reads JSON of an unexpected shape."""


class VouchError(Exception):
    """The root of every error that vouchrl raises on purpose."""

    exit_code = 3
    is_shared = False
    """Whether every rank of the run raises it."""


class CheckFailed(VouchError):
    """Something was checked and found wrong."""

    exit_code = 1


class InputError(VouchError, ValueError):
    """A recipe, file, name or setting cannot be used as given."""

    exit_code = 2


class NewerFormat(InputError):
    """A stored file is of a version that this vouchrl does not know."""


class Fault(VouchError, RuntimeError):
    """A server or grader failed. That says nothing about the policy, so a fault is never turned into a reward."""

    exit_code = 3


class PermanentFault(Fault):
    """A fault that retrying cannot fix, such as a rejected token."""


class Stopped(SystemExit):
    """A signal ended the run. Uncaught, it exits as shells expect: with 128 plus the signal's number."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(128 + number)
        self.message, self.exit_code = message, 128 + number


def one_line(cause: BaseException | str, limit: int = 400) -> str:
    """Flatten and shorten another program's message, so that it fits inside one of ours."""
    text = " ".join(str(cause).split()) or type(cause).__name__
    text = "".join(char if char.isprintable() else "?" for char in text[: limit + 1])
    return text if len(text) <= limit else text[: limit - 3] + "..."


def described(error: BaseException, suspects: bool = False) -> str:
    """An exception's type and message on one line, without secrets. `suspects` is as for `scrubbed`."""
    name = type(error).__name__
    return f"{name}: {one_line(scrubbed_message(str(error)[:20_000], suspects))}" if str(error) else name


def nearest(name: str, known: Iterable[str]) -> str:
    """A suggestion to append to a message about the unknown `name`, or nothing."""
    close = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def require_positive(**limits: float) -> None:
    for name, value in limits.items():
        if not 0 < value < float("inf"):
            raise InputError(f"--{name.replace('_', '-')} must be a number above 0")


def require_format(file: object, found: object, newest: int) -> None:
    if found not in range(1, newest + 1):
        raise NewerFormat(f"{file} has format {one_line(str(found), 20)}; a newer vouchrl is needed to read it")
