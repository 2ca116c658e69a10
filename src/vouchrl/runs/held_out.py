"""A recipe's held-out episodes in the ledger, the scores that follow from them, and whether they were held out."""

import re
import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from vouchrl.core.episode import Prompt
from vouchrl.core.stats import mean_interval
from vouchrl.evidence.canonical import canonical, digest, parse
from vouchrl.evidence.files import is_plain_file, write_atomically
from vouchrl.runs.layout import held_out_file
from vouchrl.runs.ledger import Row

SCORES = ("before", "after", "constant")

# Printable to Python, and drawn as nothing: the grapheme joiner, fillers, variation selectors and the blank of Braille.
_IS_BLANK = re.compile(r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\ufe00-\ufe0f\U000e0100-\U000e01ef]")


def write_episodes(run: Path, score: str, rows: Sequence[Row]) -> None:
    write_atomically(run / held_out_file(score), b"".join(canonical(row) + b"\n" for row in rows))


def read_episodes(run: Path, score: str) -> list[Row] | None:
    """None where the run has not kept them, as runs of the first release have not."""
    if not is_plain_file(path := run / held_out_file(score)):
        return None
    return [cast(Row, parse(line)) for line in path.read_bytes().splitlines()]


def kept_episodes(run: Path) -> dict[str, list[Row]]:
    return {score: rows for score in SCORES if (rows := read_episodes(run, score))}


def summary(rows: Sequence[Row], names: Sequence[str], within: Sequence[float] | None = None) -> dict[str, Any]:
    """`within` is the range of the reward. The scores of runs before version 5 of the plan have none."""

    def mean(values: list[float | None]) -> float | None:
        numbers = [value for value in values if value is not None]
        return statistics.fmean(numbers) if numbers else None

    rewards = [row["reward"] for row in rows]
    interval = mean_interval([reward for reward in rewards if reward is not None], within)
    return {
        "mean": mean(rewards),
        "interval": interval and list(interval),
        "episodes": len(rows),
        "unscored": rewards.count(None),
        "rewards": {name: mean([row["scores"][name] for row in rows]) for name in names},
    } | ({} if within is None else {"range": list(within)})


def point(rows: Sequence[Row], within: Sequence[float]) -> dict[str, Any]:
    """A point of the held-out curve."""
    figures = summary(rows, [], within)
    return {"step": rows[0]["step"], "mean": figures["mean"], "interval": figures["interval"]}


def reward_range(seen: Iterable[float | None], top: float | None, assumed: float) -> list[float]:
    """The range of a reward: it covers 0, the rewards `seen`, and `top`, the pay of a right answer.

    Where that pay is not known, a reward that is not a penalty is taken to reach `assumed`.
    """
    known = [value for value in [*seen, top] if value is not None]
    is_open = top is None and max(known, default=0) >= 0
    low, high = min([0.0, *known]), max([0.0, *known, *[assumed] * is_open])
    return [low, high if high > low else 1.0]


def task_key(prompt: Prompt) -> str:
    """Two prompts pose one task if they differ only in letter case, spacing, Unicode form and invisible characters."""
    text = prompt if isinstance(prompt, str) else "".join(str(message.get("content")) for message in prompt)
    letters = "".join(unicodedata.normalize("NFKC", text).casefold().split())
    if not letters.isascii() or not letters.isprintable():
        letters = "".join(char for char in letters if char.isprintable() and not _IS_BLANK.match(char))
    return digest(letters)[:32]


def seen_by_server(played: Mapping[str, Sequence[Row]], trained: Collection[str]) -> int:
    """How many of a server's held-out tasks were trained on, given each score's episodes and the keys of training's.

    A prompt need not be the whole task: a server may hide a word to guess. That shows where episodes which begin
    alike, under a policy without chance, go on differently. Such tasks are told apart by their seeds alone.
    """
    courses, keys = defaultdict(set), list[str]()
    for score, rows in played.items():
        for key, row in zip(own := [task_key(row["prompt"]) for row in rows], rows, strict=True):
            courses[score, key].add(digest([row["messages"], row["scores"]]))
        keys = keys or own
    hidden = {key for (_, key), seen in courses.items() if len(seen) > 1}
    return sum(key in trained and key not in hidden for key in keys)


def with_overlap(score: dict[str, Any], seen: int) -> dict[str, Any]:
    """`score`, saying how many of its tasks were `seen` in training, and so whether it is a held-out score."""
    return score | {"held_out": not seen, "trained_on": seen} if "episodes" in score else score
