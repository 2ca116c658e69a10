"""The ledger: a line for each episode, and a line for each step that chains them by digest."""

import hashlib
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vouchrl.core.episode import Episode
from vouchrl.core.errors import CheckFailed, require_format
from vouchrl.evidence.canonical import canonical, parse, plain
from vouchrl.evidence.files import is_plain_file, sync_tree
from vouchrl.evidence.secrets import blanked
from vouchrl.runs.layout import EPISODES, LEDGER, STEPS

Row = dict[str, Any]
Position = dict[str, Any]
"""The ledger after a step: its `step`, its `head` digest, and the `bytes` of each of its two files."""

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
        **{name: plain(getattr(episode, name)) for name in ("prompt", "messages", "actions", "scores", "columns")},
        "id": episode.id,
        "step": step,
        "reset": blanked(plain(episode.reset)),
        "logprobs": episode.logprobs and [value if math.isfinite(value) else None for value in episode.logprobs],
        "reward": episode.reward(weights),
    }


def _beginning(origin: str) -> Position:
    return {"step": 0, "head": origin, "bytes": {STEPS: 0, EPISODES: 0}}


def _after(position: Position, line: bytes, episode_bytes: int) -> Position:
    sizes = {STEPS: position["bytes"][STEPS] + len(line), EPISODES: position["bytes"][EPISODES] + episode_bytes}
    return {"step": position["step"] + 1, "head": hashlib.sha256(line).hexdigest(), "bytes": sizes}


class LedgerWriter:
    """Writes on from `position`, or from the beginning. Whatever lies past that is dropped."""

    def __init__(self, run: Path, origin: str, position: Position | None = None) -> None:
        self._run, self._position = run, position or _beginning(origin)
        (run / LEDGER).mkdir(exist_ok=True)
        for name in (STEPS, EPISODES):
            (run / name).touch()
        self.settle()

    @property
    def head(self) -> str:
        return str(self._position["head"])

    def position(self) -> Position:
        return self._position

    def append(self, line: Mapping[str, Any], episodes: Sequence[Row]) -> None:
        rows = b"".join(canonical(row) + b"\n" for row in episodes)
        links = {"episodes": len(episodes), "episodes_sha256": hashlib.sha256(rows).hexdigest(), "previous": self.head}
        text = canonical({**line, **links, "format": LEDGER_FORMAT}) + b"\n"
        for name, data in [(EPISODES, rows), (STEPS, text)]:
            with (self._run / name).open("ab") as file:
                file.write(data)
        self._position = _after(self._position, text, len(rows))

    def settle(self) -> None:
        """Cut off any step that was not written whole, and wait until the rest is on disk."""
        for name in (STEPS, EPISODES):
            os.truncate(self._run / name, self._position["bytes"][name])
        sync_tree(self._run / LEDGER)


def read_steps(run: Path, origin: str) -> Iterator[Step]:
    """Each step in turn, once its digests have passed. Raises `BrokenLedger` at the first that does not."""
    for name in (STEPS, EPISODES):
        if (run / LEDGER).is_symlink() or not is_plain_file(run / name):
            raise BrokenLedger(f"{name} is missing")
    position = _beginning(origin)
    with (run / STEPS).open("rb") as steps, (run / EPISODES).open("rb") as episodes:
        while text := steps.readline(_LONGEST_LINE):
            number = position["step"] + 1
            try:
                line = parse(text)
                if not text.endswith(b"\n") or (line["step"], line["previous"]) != (number, position["head"]):
                    raise ValueError
                lines = iter(lambda: episodes.readline(_LONGEST_LINE), b"")
                texts = list(itertools.islice(lines, line["episodes"]))
                if hashlib.sha256(b"".join(texts)).hexdigest() != line["episodes_sha256"]:
                    raise ValueError
                rows = [parse(row) for row in texts]
            except (ValueError, LookupError, TypeError) as error:
                raise BrokenLedger(f"the ledger's chain is broken at step {number}", number) from error
            require_format(run / STEPS, line.get("format"), LEDGER_FORMAT)
            position = _after(position, text, sum(map(len, texts)))
            yield Step(line, rows, position)
        if episodes.read(1):
            raise BrokenLedger(f"the ledger has episodes past its last step, {position['step']}")
