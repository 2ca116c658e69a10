"""The ledger: a line for each episode in its rank's file, and a line for each step that chains them by digest."""

import hashlib
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from vouchrl.core.distributed_map import spread
from vouchrl.core.episode import Episode
from vouchrl.core.errors import MALFORMED, CheckFailed, require_format
from vouchrl.core.secrets import blanked, without_credentials
from vouchrl.evidence.canonical import canonical, parse, plain
from vouchrl.evidence.files import is_plain_file, sync_tree
from vouchrl.runs.layout import LEDGER, STEPS, episodes_file
from vouchrl.runs.plans import Origin

Row = dict[str, Any]
Part = dict[str, Any]
"""What one rank wrote in one step: how many `episodes`, their `bytes`, and the `sha256` of those."""
Position = dict[str, Any]
"""The ledger after a step: its `step`, its `head` digest, and the `bytes` of each of its files."""

LEDGER_FORMAT = 1

_LONGEST_LINE = 256 * 2**20


class BrokenLedger(CheckFailed):
    def __init__(self, message: str, step: int | None = None) -> None:
        super().__init__(message)
        self.step = step


@dataclass(frozen=True)
class Step:
    line: dict[str, Any]
    episodes: list[Row]
    """Those sampled during the step. It may train on earlier ones too, and leave some of these to later steps."""
    position: Position

    @property
    def number(self) -> int:
        return int(self.position["step"])

    def batches(self) -> list[list[Row]]:
        return [list(rows) for _, rows in itertools.groupby(self.episodes, key=lambda row: row["batch"])]


def episode_row(episode: Episode, step: int, weights: Sequence[float]) -> Row:
    kept = ("batch", "group", "sample", "seed", "task", "prompt_ids", "completion_ids", "mask", "advantage", "end")
    return {
        **{name: getattr(episode, name) for name in kept},
        **{name: plain(getattr(episode, name)) for name in ("prompt", "messages", "actions", "scores")},
        "columns": episode.columns and without_credentials(plain(episode.columns)),
        "id": episode.id,
        "step": step,
        "reset": blanked(plain(episode.reset)),
        "logprobs": episode.logprobs and [value if math.isfinite(value) else None for value in episode.logprobs],
        "reward": episode.reward(weights),
    }


def _beginning(origin: Origin) -> Position:
    return {"step": origin.step, "head": origin.head, "bytes": {STEPS: 0, episodes_file(0): 0}}


def _after(position: Position, line: bytes, parts: Sequence[Part]) -> Position:
    added = {STEPS: len(line), **{episodes_file(rank): part["bytes"] for rank, part in enumerate(parts)}}
    sizes = position["bytes"] | {name: position["bytes"].get(name, 0) + size for name, size in added.items()}
    return {"step": position["step"] + 1, "head": hashlib.sha256(line).hexdigest(), "bytes": sizes}


def write_part(run: Path, rank: int, episodes: Sequence[Row]) -> Part:
    """A rank's own episodes of a step. They count once `LedgerWriter.append` has been given every rank's part."""
    rows = b"".join(canonical(row) + b"\n" for row in episodes)
    with (run / episodes_file(rank)).open("ab") as file:
        file.write(rows)
    return {"episodes": len(episodes), "bytes": len(rows), "sha256": hashlib.sha256(rows).hexdigest()}


class LedgerWriter:
    """Writes on from `position`, or from the beginning. Whatever lies past that is dropped."""

    def __init__(self, run: Path, origin: Origin, position: Position | None = None) -> None:
        self._run, self._position = run, position or _beginning(origin)
        (run / LEDGER).mkdir(exist_ok=True)
        for name in (STEPS, episodes_file(0)):
            (run / name).touch()
        self.settle()

    @property
    def head(self) -> str:
        return str(self._position["head"])

    def position(self) -> Position:
        return self._position

    def append(self, line: Mapping[str, Any], parts: Sequence[Part]) -> None:
        text = canonical({**line, "parts": parts, "previous": self.head, "format": LEDGER_FORMAT}) + b"\n"
        with (self._run / STEPS).open("ab") as file:
            file.write(text)
        self._position = _after(self._position, text, parts)

    def settle(self) -> None:
        """Cut off any step that was not written whole, and wait until the rest is on disk."""
        for path in [self._run / STEPS, *(self._run / LEDGER).glob("episodes*.jsonl")]:
            if path.stat().st_size > (size := self._position["bytes"].get(f"{LEDGER}/{path.name}", 0)):
                os.truncate(path, size)
        sync_tree(self._run / LEDGER)


def _broken_at(number: int) -> BrokenLedger:
    return BrokenLedger(f"the ledger's chain is broken at step {number}", number)


def _opened(run: Path, name: str) -> BinaryIO:
    if (run / LEDGER).is_symlink() or not is_plain_file(run / name):
        raise BrokenLedger(f"{name} is missing")
    return (run / name).open("rb")


def _lines(run: Path, origin: Origin) -> Iterator[tuple[dict[str, Any], Position]]:
    position = _beginning(origin)
    with _opened(run, STEPS) as steps:
        while text := steps.readline(_LONGEST_LINE):
            number = position["step"] + 1
            try:
                line = parse(text)
                if not text.endswith(b"\n") or (line["step"], line["previous"]) != (number, position["head"]):
                    raise ValueError
            except MALFORMED as error:
                raise _broken_at(number) from error
            require_format(run / STEPS, line.get("format"), LEDGER_FORMAT)
            try:
                position = _after(position, text, line["parts"])
            except MALFORMED as error:
                raise _broken_at(number) from error
            yield line, position


def _part(run: Path, rank: int, line: Mapping[str, Any], position: Position) -> list[bytes]:
    with _opened(run, episodes_file(rank)) as file:
        try:
            part = line["parts"][rank]
            file.seek(position["bytes"][episodes_file(rank)] - part["bytes"])
            texts = list(itertools.islice(iter(lambda: file.readline(_LONGEST_LINE), b""), part["episodes"]))
            if (sum(map(len, texts)), hashlib.sha256(b"".join(texts)).hexdigest()) != (part["bytes"], part["sha256"]):
                raise ValueError
        except (*MALFORMED, OSError) as error:
            raise _broken_at(position["step"]) from error
    return texts


def read_steps(run: Path, origin: Origin, ranks: int | None = None) -> Iterator[Step]:
    """Each step in turn, once its digests have passed. Raises `BrokenLedger` at the first that does not.

    With `ranks`, only the episodes of that many are read.
    """
    position = _beginning(origin)
    for line, position in _lines(run, origin):
        texts = [text for rank in range(len(line["parts"]))[:ranks] for text in _part(run, rank, line, position)]
        try:
            rows = sorted(map(parse, texts), key=lambda row: row["batch"])
        except MALFORMED as error:
            raise _broken_at(position["step"]) from error
        yield Step(line, rows, position)
    for name, size in position["bytes"].items():
        with _opened(run, name) as file:
            if file.seek(0, os.SEEK_END) > size:
                raise BrokenLedger(f"the ledger has episodes past its last step, {position['step']}")


def _check_parts(job: tuple[Path, int, list[Part]]) -> int | None:
    """The first step, counted within the ledger, at which a rank's file differs from these parts, if any."""
    run, rank, parts = job
    with _opened(run, episodes_file(rank)) as file:
        for number, part in enumerate(parts, 1):
            if hashlib.sha256(file.read(part["bytes"])).hexdigest() != part["sha256"]:
                return number
    return None


def position_after(run: Path, origin: Origin, step: int) -> Position | None:
    """Where the ledger stood after `step`, once all its digests up to there have passed. None if it is shorter."""
    parts, last = [], _beginning(origin)
    for line, last in itertools.islice(_lines(run, origin), max(step - origin.step, 0)):  # noqa: B007
        parts.append(line["parts"])
    jobs = [(run.absolute(), rank, list(own)) for rank, own in enumerate(zip(*parts, strict=False))]
    if broken := [number for number in spread(_check_parts, jobs) if number]:
        raise _broken_at(origin.step + min(broken))
    return last if last["step"] == step else None
