"""Finding episodes in a ledger, which may be large and still growing. Only the lines that are wanted are parsed.

It trusts the ledger, which `verify` does not. A line is canonical JSON, so its keys come in a known order, and a
quotation mark inside a string is always escaped.
"""

import heapq
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

from vouchrl.core.errors import MALFORMED, CheckFailed
from vouchrl.core.prompts import as_text
from vouchrl.evidence.canonical import parse
from vouchrl.evidence.files import is_plain_file
from vouchrl.runs.layout import LEDGER, STEPS
from vouchrl.runs.ledger import Row

_TAIL = 2**16


def _field(line: bytes, key: bytes) -> bytes:
    """The value of one of the keys that follow all nested values but `scores`, whose own are numbers too."""
    start = line.rindex(key) + len(key)
    return line[start : line.find(b",", start)]


def _step(line: bytes) -> int:
    return int(_field(line, b',"step":'))


@dataclass(frozen=True)
class Query:
    step: int | None = None
    task: int | None = None
    group: str | None = None
    """As `batch/group`."""
    min_reward: float | None = None
    max_reward: float | None = None
    text: str | None = None

    def lines(self, lines: Iterator[bytes]) -> Iterator[bytes]:
        """Those that may match."""
        if self.task is not None:
            end = b'"task":%d}\n' % self.task
            lines = (line for line in lines if line.endswith(end))
        if self.group is not None:
            start = f',"id":"{self.group}/'.encode()
            lines = (line for line in lines if start in line)
        if self.text is not None:
            text = json.dumps(self.text)[1:-1].encode()
            lines = (
                one
                for one in lines
                if text in one and text in one[one.find(b'"messages":') : one.rfind(b',"prompt_ids":')]
            )
        if (self.min_reward, self.max_reward) != (None, None):
            lines = (line for line in lines if self._has_reward(line))
        return lines

    def _has_reward(self, line: bytes) -> bool:
        end = line.rindex(b',"sample":', 0, line.rindex(b',"scores":{'))
        if (text := line[line.rindex(b":", 0, end) + 1 : end]) == b"null":
            return False
        reward = float(text)
        return (self.min_reward is None or reward >= self.min_reward) and (
            self.max_reward is None or reward <= self.max_reward
        )

    def has_text(self, row: Row) -> bool:
        messages = [
            *([{"content": row["prompt"]}] if isinstance(row["prompt"], str) else row["prompt"]),
            *row["messages"],
        ]
        texts = (as_text(message.get(key) or "") for message in messages for key in ("content", "tool_calls"))
        return self.text is None or any(self.text in text for text in texts)


def last_step(run: Path) -> int | None:
    """The last step that the ledger has whole."""
    if not is_plain_file(run / STEPS):
        return None
    with (run / STEPS).open("rb") as file:
        size, length = file.seek(0, os.SEEK_END), _TAIL
        while True:
            file.seek(max(size - length, 0))
            lines = file.read().split(b"\n")[length < size : -1]
            if lines or length >= size:
                break
            length *= 4
    try:
        return int(parse(lines[-1])["step"]) if lines else None
    except MALFORMED as error:
        raise CheckFailed(f"{run / STEPS} is damaged; `vouchrl verify` says where") from error


def _seek_step(file: BinaryIO, step: int) -> None:
    """Go to the first line of `step` or of a later one, by bisection."""
    low, high = 0, file.seek(0, os.SEEK_END)

    def next_line(place: int) -> None:
        file.seek(max(place - 1, 0))
        if place:
            file.readline()

    while low < high:
        next_line(middle := (low + high) // 2)
        line = file.readline()
        low, high = (middle + 1, high) if line.endswith(b"\n") and _step(line) < step else (low, middle)
    next_line(low)


def _rows(path: Path, query: Query, first: int, last: int) -> Iterator[Row]:
    with path.open("rb") as file:
        _seek_step(file, last + 1)
        end = file.tell()
        _seek_step(file, first)

        def lines(left: int = end - file.tell()) -> Iterator[bytes]:
            while left > 0 and (some := file.readlines(min(left, 2**20) - 1 or 1)):
                left -= sum(map(len, some))
                yield from some if some[-1].endswith(b"\n") else some[:-1]

        yield from filter(query.has_text, (cast(Row, parse(line)) for line in query.lines(lines())))


def find_episodes(run: Path, query: Query) -> Iterator[Row]:
    """The episodes of whole steps that match, in the order in which they were sampled."""
    if (last := last_step(run)) is None:
        return
    first, last = (0, last) if query.step is None else (query.step, min(query.step, last))
    files = sorted(filter(is_plain_file, (run / LEDGER).glob("episodes*.jsonl")))
    try:
        every = (_rows(path, query, first, last) for path in files)
        yield from heapq.merge(*every, key=lambda row: (row["batch"], row["group"], row["sample"]))
    except MALFORMED as error:
        raise CheckFailed(f"the ledger of {run} is damaged; `vouchrl verify` says where") from error
