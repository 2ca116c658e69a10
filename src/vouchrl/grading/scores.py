"""Validating a grader's output, and guarding calls to a grader that runs in this process."""

import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from vouchrl.core.episode import Score
from vouchrl.core.errors import Fault, VouchError, described, one_line
from vouchrl.core.forks import forks_end_here
from vouchrl.core.retry import DEFAULT_RETRIES, pause_or_raise, retrying
from vouchrl.core.secrets import scrubbed_message

LOG_HOOKS = ("log_extra", "log_metric")
"""The keywords through which TRL lets a grader log."""

_LARGEST = 3.4e38  # TRL keeps rewards in float32


class NotFinite(Fault):
    """A score is NaN, infinite or not a number."""


class WrongCount(Fault):
    """The grader did not give one score for each completion."""


class Hung(Fault):
    """The grader exceeded its time limit."""


class AteMemory(Fault):
    """The grader exceeded its memory limit."""


def as_number(value: Any) -> float | None:
    """`value` as a reward, or None if it is not a finite number."""
    try:
        number = float("nan") if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if abs(number) <= _LARGEST else None


def checked_scores(name: str, output: Any, count: int) -> list[Score]:
    """A grader's output as `count` scores."""
    if not isinstance(output, Iterable) or isinstance(output, str | bytes | Mapping):
        raise WrongCount(f"grader {name} returned {type(output).__name__}, not a list with a score for each completion")
    values = list(output)
    if len(values) != count:
        raise WrongCount(f"grader {name} returned {len(values)} scores for {count} completions")
    scores = [None if value is None else as_number(value) for value in values]
    for value, score in zip(values, scores, strict=True):
        if score is None and value is not None:
            shown = one_line(scrubbed_message(repr(value)[:2000], suspects=True), 60)
            raise NotFinite(f"grader {name} returned {shown}; a score is a finite number or None")
    return scores


def distinct_names(names: Sequence[str]) -> list[str]:
    """`names`, with a number after each repeat, so that every grader's scores are recorded apart."""
    return [f"{name}_{names[:i].count(name) + 1}" if name in names[:i] else name for i, name in enumerate(names)]


class HeldLogs:
    """Buffers calls to the log hooks, so that an attempt which ends in a fault logs nothing."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = []

    def hooks(self) -> dict[str, Callable[..., None]]:
        def hold(hook: str) -> Callable[..., None]:
            return lambda *args, **kwargs: self.calls.append((hook, args, kwargs))

        return {hook: hold(hook) for hook in LOG_HOOKS}

    def release(self, keywords: Mapping[str, Any]) -> None:
        for hook, args, kwargs in self.calls:
            if hook in keywords:
                keywords[hook](*args, **kwargs)


@contextmanager
def guarded_attempt(name: str, keywords: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the keywords for one call of a grader.

    Any exception in the block becomes a fault with its secrets removed.
    """
    logs = HeldLogs()
    try:
        with forks_end_here():
            yield {**keywords, **logs.hooks()}
    except Exception as error:
        trace, message = "".join(traceback.format_exception(error)), str(error)
        public = scrubbed_message(message, suspects=True)
        fault = error if isinstance(error, VouchError) else Fault(f"grader {name} crashed: {described(error, True)}")
        if public != message or scrubbed_message(trace) != trace:  # Python would print the secret with the cause
            fault.args = (public,) if fault is error else fault.args
            fault.add_note(scrubbed_message(trace, suspects=True))
            raise fault.with_traceback(None) from None
        if fault is error:
            raise
        raise fault from error
    logs.release(keywords)


def guarded(name: str, grader: Callable[..., Any]) -> Callable[..., list[Score]]:
    """`grader`, with its scores checked and its faults retried."""

    def attempt(keywords: dict[str, Any]) -> list[Score]:
        with guarded_attempt(name, keywords) as given:
            return checked_scores(name, grader(**given), len(keywords["completions"]))

    return lambda **keywords: retrying(lambda: attempt(keywords), DEFAULT_RETRIES)


def guarded_async(name: str, grader: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[list[Score]]]:
    """`guarded`, for a coroutine function."""
    import asyncio

    async def call(**keywords: Any) -> list[Score]:
        failures = 0
        while True:
            try:
                with guarded_attempt(name, keywords) as given:
                    return checked_scores(name, await grader(**given), len(keywords["completions"]))
            except Fault as fault:
                failures += 1
                await asyncio.sleep(pause_or_raise(fault, failures, DEFAULT_RETRIES))

    return call
