"""The log: starts, resumes, faults and timings. They differ between equal runs, so the ledger has none of them."""

import contextlib
import datetime
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vouchrl.core.secrets import scrubbed_result
from vouchrl.evidence.canonical import canonical, parse, plain
from vouchrl.evidence.files import is_plain_file
from vouchrl.runs.layout import LOG

Event = dict[str, Any]

LOG_FORMAT = 1


def note(run: Path, event: str, **facts: Any) -> None:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    with (run / LOG).open("a+b") as file:
        _drop_torn_line(file)
        file.write(
            canonical({**scrubbed_result(plain(facts)), "event": event, "format": LOG_FORMAT, "time": now}) + b"\n"
        )


def _drop_torn_line(file: Any) -> None:
    """Remove the last line if a kill or a full disk has cut it short."""
    end = file.seek(0, os.SEEK_END)
    whole = end
    while whole and os.pread(file.fileno(), 1, whole - 1) != b"\n":
        whole -= 1
    if whole < end:
        file.truncate(whole)


def read_events(run: Path, *names: str) -> Iterator[Event]:
    """Every event, or those with one of `names`."""
    if not is_plain_file(run / LOG):
        return
    mark = re.compile(b'"event": ?"(%s)"' % "|".join(names).encode() if names else b"")
    with (run / LOG).open("rb") as file:
        for line in filter(mark.search, file):
            with contextlib.suppress(ValueError):  # whether the log is whole is for the record to show
                if (event := parse(line)).get("event") in names or not names:
                    yield event


def standing_events(run: Path, *names: str) -> list[Event]:
    """The events with one of `names`, without those of steps that a resume has dropped. Each must have a `step`."""
    events: list[Event] = []
    for event in read_events(run, "resume", *names):
        if event["event"] == "resume":
            events = [one for one in events if one["step"] <= event["step"]]
        else:
            events.append(event)
    return events


def last_event(run: Path, name: str | None = None) -> Event:
    """The newest event, of the given name if there is one. Empty where there is none."""
    last: Event = {}
    for event in read_events(run, *[name] if name else []):
        last = event
    return last


def is_unsealed_run(source: Path) -> bool:
    """Whether `source` is the place of the record of a run that is still going, or was killed."""
    return not source.exists() and last_event(source.parent).get("event") not in ("end", None)
