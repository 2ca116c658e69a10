"""The ledger: a line for each episode in its rank's file, and a line for each step that chains them by digest."""

import hashlib
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NotRequired, TypedDict, cast

from vouchrl.core.distributed_map import spread
from vouchrl.core.episode import End, Episode, Message, Prompt, Score
from vouchrl.core.errors import MALFORMED, CheckFailed, require_format
from vouchrl.core.secrets import blanked, without_credentials
from vouchrl.evidence.canonical import canonical, parse, plain
from vouchrl.evidence.files import is_plain_file, sync_tree
from vouchrl.runs.layout import LEDGER, STEPS, episodes_file
from vouchrl.runs.plans import Origin, Plan, origin


class Row(TypedDict):
    """An episode's line. docs/formats.md says what each key means."""

    id: str
    batch: int
    group: int
    sample: int
    step: int
    seed: int
    task: int | None
    reset: dict[str, Any]
    prompt: Prompt
    messages: list[Message]
    actions: list[dict[str, Any] | None]
    end: End
    prompt_ids: list[int]
    completion_ids: list[int]
    mask: list[int]
    logprobs: list[float | None] | None
    scores: dict[str, Score]
    reward: Score
    advantage: float | None
    columns: dict[str, Any] | None
    supports: NotRequired[list[list[int]]]


class Part(TypedDict):
    """What one rank wrote in one step: how many episodes, how many bytes, and the digest of those bytes."""

    episodes: int
    bytes: int
    sha256: str


class StepLine(TypedDict):
    """An optimiser step's line. `LedgerWriter.append` adds the last three keys."""

    step: int
    epoch: float
    max_steps: int
    learning_rate: float
    grad_norm: float | None
    micro_batches: list[list[str]]
    sampling: NotRequired[dict[str, Any]]
    """How the step's sampling differed from the plan's, if it did."""
    parts: NotRequired[list[Part]]
    previous: NotRequired[str]
    format: NotRequired[int]


class Position(TypedDict):
    """The ledger after a step: the digest of that step's line, and the size of each of the ledger's files."""

    step: int
    head: str
    bytes: dict[str, int]


LEDGER_FORMAT = 3
"""Version 2 adds a step's `sampling`, and 3 its episodes' `supports`. A line has the lowest version that fits it."""

_LONGEST_LINE = 256 * 2**20


class BrokenLedger(CheckFailed):
    def __init__(self, message: str, step: int | None = None) -> None:
        super().__init__(message)
        self.step = step

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.step)


@dataclass(frozen=True)
class Step:
    line: StepLine
    episodes: list[Row]
    """The episodes sampled during the step. It may also train on earlier ones, and leave some of these for later."""
    position: Position

    @property
    def number(self) -> int:
        return int(self.position["step"])

    def own_sampler(self, plan: Plan) -> bool:
        """Whether our sampler drew this step's episodes, so that they have the loss's log-probabilities."""
        return bool(self.line.get("sampling", {}).get("own_sampler", plan["own_sampler"]))

    def batches(self) -> list[list[Row]]:
        return [list(rows) for _, rows in itertools.groupby(self.episodes, key=lambda row: row["batch"])]


def episode_row(episode: Episode, step: int, weights: Sequence[float] | None) -> Row:
    row: Row = {
        "id": episode.id,
        "batch": episode.batch,
        "group": episode.group,
        "sample": episode.sample,
        "step": step,
        "seed": episode.seed,
        "task": episode.task,
        "reset": episode.reset and blanked(plain(episode.reset)),
        "prompt": plain(episode.prompt),
        "messages": plain(episode.messages),
        "actions": plain(episode.actions),
        "end": episode.end,
        "prompt_ids": episode.prompt_ids,
        "completion_ids": episode.completion_ids,
        "mask": episode.mask,
        "logprobs": None if episode.logprobs is None else [v if math.isfinite(v) else None for v in episode.logprobs],
        "scores": plain(episode.scores),
        "reward": episode.reward(weights),
        "advantage": episode.advantage,
        "columns": episode.columns and without_credentials(plain(episode.columns)),
    }
    if episode.supports and not episode.held_out:
        row["supports"] = episode.supports
    return row


def without_token_details(row: Row) -> Row:
    """A far smaller row, which keeps the completion's tokens alone."""
    return {**row, "prompt_ids": [], "mask": [], "logprobs": None, "supports": []}


def recorded_episode(row: Row, held_out: bool = False) -> Episode:
    """The episode that `row` records, without its scores. A log-probability that the row lacks is NaN."""
    return Episode(
        row["batch"],
        row["group"],
        row["sample"],
        row["seed"],
        row["task"],
        held_out,
        scenario=row["reset"].get("scenario_id"),
        prompt=row["prompt"],
        messages=row["messages"],
        prompt_ids=row["prompt_ids"],
        completion_ids=row["completion_ids"],
        mask=row["mask"],
        logprobs=None if row["logprobs"] is None else [math.nan if v is None else v for v in row["logprobs"]],
        actions=row["actions"],
        advantage=row["advantage"],
        supports=row.get("supports"),
    )


def _beginning(origin: Origin) -> Position:
    return {"step": origin.step, "head": origin.head, "bytes": {STEPS: 0, episodes_file(0): 0}}


def _after(position: Position, line: bytes, parts: Sequence[Part]) -> Position:
    added = {STEPS: len(line), **{episodes_file(rank): part["bytes"] for rank, part in enumerate(parts)}}
    sizes = position["bytes"] | {name: position["bytes"].get(name, 0) + size for name, size in added.items()}
    return {"step": position["step"] + 1, "head": hashlib.sha256(line).hexdigest(), "bytes": sizes}


def write_part(run: Path, rank: int, episodes: Sequence[Row]) -> Part:
    """Append this rank's episodes of a step. They count once `LedgerWriter.append` has been given every rank's part."""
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

    def append(self, line: StepLine, parts: Sequence[Part], has_supports: bool = False) -> None:
        version = 3 if has_supports else 2 if "sampling" in line else 1
        text = canonical({**line, "parts": parts, "previous": self.head, "format": version}) + b"\n"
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


def read_lines(run: Path, origin: Origin, is_live: bool = False) -> Iterator[tuple[StepLine, Position]]:
    """Each step's line, with the ledger's position after it. No episode is read.

    With `is_live`, a last line that is still being written is left out.
    """
    position = _beginning(origin)
    with _opened(run, STEPS) as steps:
        while (text := steps.readline(_LONGEST_LINE)) and (text.endswith(b"\n") or not is_live):
            number = position["step"] + 1
            try:
                line = cast(StepLine, parse(text))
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


def _part(run: Path, rank: int, line: StepLine, position: Position) -> list[bytes]:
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


def read_step(run: Path, line: StepLine, position: Position, ranks: int | None = None) -> Step:
    """The step of a line that `read_lines` gave. With `ranks`, only the episodes of that many are read."""
    texts = [text for rank in range(len(line["parts"]))[:ranks] for text in _part(run, rank, line, position)]
    try:
        return Step(line, sorted((cast(Row, parse(text)) for text in texts), key=lambda row: row["batch"]), position)
    except MALFORMED as error:
        raise _broken_at(position["step"]) from error


def require_end(run: Path, origin: Origin, position: Position | None) -> None:
    """Raise if any file of the ledger goes on past `position`, which is None for a ledger without steps."""
    position = position or _beginning(origin)
    for name, size in position["bytes"].items():
        with _opened(run, name) as file:
            if file.seek(0, os.SEEK_END) > size:
                raise BrokenLedger(f"the ledger has episodes past its last step, {position['step']}")


def read_steps(run: Path, origin: Origin, ranks: int | None = None) -> Iterator[Step]:
    """Each step in turn, once its digests have passed. Raises `BrokenLedger` at the first that does not."""
    position = None
    for line, position in read_lines(run, origin):
        yield read_step(run, line, position, ranks)
    require_end(run, origin, position)


def has_signal(run: Path, plan: Plan) -> bool:
    """Whether any episode had an advantage, or none has been sampled yet. It reads only as far as the first."""
    has_episodes = False
    for step in read_steps(run, origin(plan)):
        if any(row["advantage"] for row in step.episodes):
            return True
        has_episodes |= bool(step.episodes)
    return not has_episodes


def steps_between(run: Path, origin: Origin, first: int, last: int) -> Iterator[Step]:
    lines = itertools.islice(read_lines(run, origin), first - origin.step - 1, last - origin.step)
    return (read_step(run, line, position) for line, position in lines)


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
    for line, last in itertools.islice(read_lines(run, origin), max(step - origin.step, 0)):  # noqa: B007
        parts.append(line["parts"])
    jobs = [(run.absolute(), rank, list(own)) for rank, own in enumerate(zip(*parts, strict=False))]
    if broken := [number for number in spread(_check_parts, jobs) if number]:
        raise _broken_at(origin.step + min(broken))
    return last if last["step"] == step else None
