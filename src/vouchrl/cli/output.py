"""Output for all commands: the result goes to standard output, as JSON or text, and all else to standard error."""

import contextlib
import json
import logging
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from vouchrl.core.distributed_map import launched_rank
from vouchrl.core.errors import Stopped, VouchError, described
from vouchrl.core.secrets import scrubbed_message
from vouchrl.evidence.findings import EXIT_CODES

Result = dict[str, Any]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Encoding = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The tables' encoding, such as cp1251.", show_default="Unicode or Windows-1252"),
]

_RANK_ZERO_SECONDS = 10.0


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, since a progress bar replaces it to keep lines above itself.
        label = "warning: " if record.levelno >= logging.WARNING else ""
        print(label + scrubbed_message(record.getMessage()), file=sys.stderr)


@contextlib.contextmanager
def _logs_on_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("vouchrl"), _StderrHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if launched_rank() == 0 else logging.ERROR)
    if "WORLD_SIZE" in os.environ:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # each rank would repeat its warnings
    if launched_rank():
        warnings.simplefilter("ignore")
    logger.propagate = False
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if launched_rank() or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def given(**options: Any) -> dict[str, Any]:
    """Drop the options that are None, so that they take the library's defaults."""
    return {name: value for name, value in options.items() if value is not None}


def check_lines(result: Result) -> list[str]:
    labels = {"problems": "problem", "undecided": "undecided", "checked": "checked", "not_checked": "not checked"}
    return [f"  {label + ':':<13}{text}" for key, label in labels.items() for text in result.get(key, [])]


def fail(message: str, code: int, as_json: bool, is_shared: bool = False) -> typer.Exit:
    message = scrubbed_message(message)
    if launched_rank():
        # A launcher kills all ranks when one exits, so wait for rank 0 to close the run and print the error. If this
        # rank is still alive after that, rank 0 did not see its error, so it prints the error itself.
        if code < 128:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(_RANK_ZERO_SECONDS)
            if not is_shared:
                print(f"error: rank {launched_rank()}: {message}", file=sys.stderr)
        return typer.Exit(code)
    print(f"error: {message}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message, "exit_code": code}))
    return typer.Exit(code)


def _interrupt(number: int, frame: Any) -> None:
    raise KeyboardInterrupt(number)


def respond(work: Callable[[], Result], describe: Callable[[Result], str], as_json: bool) -> None:
    """Do `work` and print its result, or one line that says why there is none."""
    previous = signal.signal(signal.SIGTERM, _interrupt)
    try:
        with _logs_on_stderr():
            result = work()
    except Stopped as stop:
        raise fail(stop.message, stop.exit_code, as_json) from stop
    except VouchError as error:
        raise fail(str(error), error.exit_code, as_json, error.is_shared) from error
    except (OSError, MemoryError) as error:
        raise fail(described(error), 3, as_json) from error
    except KeyboardInterrupt as stop:
        number = signal.Signals(stop.args[0] if stop.args else signal.SIGINT)
        raise fail(f"stopped by {number.name}", 128 + number, as_json) from stop
    finally:
        signal.signal(signal.SIGTERM, previous)
    if launched_rank() == 0 and (text := json.dumps(result, allow_nan=False) if as_json else describe(result)):
        print(text)
    if code := EXIT_CODES.get(result.get("verdict", "pass")):
        raise typer.Exit(code)
