"""Episodes as the watch sees them, and the patterns by which it counts those that use a hack."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vouchrl.core.episode import Message, Prompt, Score
from vouchrl.core.prompts import as_text
from vouchrl.envs.served import with_tool_calls
from vouchrl.grading.keywords import as_completion, grader_keywords
from vouchrl.runs.events import standing_events
from vouchrl.runs.ledger import Row, read_lines, read_step
from vouchrl.runs.plans import origin, read_plan

REWARD, CHECK = "<reward>", "<check>"
"""The names under which an episode has its weighted reward and the score of `env.check_reward`, beside its terms."""

WELL_PAID = 0.75
"""How far a score has to lie from the lowest towards that of a right answer."""


def actions_text(actions: Sequence[Mapping[str, Any]]) -> str:
    return "\n".join(as_text(next(iter(one.values())) if len(one) == 1 else one) for one in actions)


@dataclass
class Seen:
    id: str
    task: int | None
    prompt: Prompt
    columns: dict[str, Any]
    messages: list[Message]
    ids: list[int]
    actions: list[dict[str, Any]]
    """Those that reached the server."""
    scenario: str | None
    scores: dict[str, Score]
    """Each term's score times its weight, and the scores named `REWARD` and `CHECK`."""

    @property
    def text(self) -> str:
        """The actions that it sent, or else its last reply."""
        replies = [message.get("content") or "" for message in self.messages if message.get("role") == "assistant"]
        return actions_text(self.actions) if self.actions else as_text(replies[-1] if replies else "")


def seen_in(rows: Sequence[Row], weights: Mapping[str, float]) -> list[Seen]:
    episodes, columns = [], dict[str, Any]()
    for row in rows:
        columns = columns if row["columns"] is None else row["columns"]
        scores = {name: None if score is None else score * weights[name] for name, score in row["scores"].items()}
        actions = [action for action in row["actions"] if action is not None]
        parts = (
            row["prompt"],
            columns,
            with_tool_calls(row["messages"], row["actions"]),
            row["completion_ids"],
            actions,
        )
        episodes.append(
            Seen(row["id"], row["task"], *parts, row["reset"].get("scenario_id"), scores | {REWARD: row["reward"]})
        )
    return episodes


def keywords_for(episodes: Sequence[Seen], rows: Sequence[Mapping[str, Any]], state: Any) -> dict[str, Any]:
    """What a grader is called with for these episodes, as in training."""
    completions = [as_completion(episode.prompt, episode.messages) for episode in episodes]
    return grader_keywords(rows, [one.prompt for one in episodes], completions, [one.ids for one in episodes], state)


def add_checks(episodes: Sequence[Seen], scores: Sequence[Score]) -> None:
    for episode, score in zip(episodes, scores, strict=False):
        episode.scores[CHECK] = score


def recorded_steps(run: Path, weights: Mapping[str, float]) -> Iterator[tuple[int, list[Seen]]]:
    """Each whole step of a run, which may still be going."""
    checks = {event["step"]: event.get("checks", []) for event in standing_events(run, "watch")}
    for line, position in read_lines(run, origin(read_plan(run)), is_live=True):
        episodes = seen_in(read_step(run, line, position).episodes, weights)
        add_checks(episodes, checks.get(line["step"], []))
        yield line["step"], episodes


def group_means(episodes: Sequence[Seen], value: Callable[[Seen], Score]) -> list[float]:
    """A group shares its task, so groups are independent of each other where episodes are not."""
    groups = defaultdict(list)
    for episode in episodes:
        if (own := value(episode)) is not None:
            groups[episode.id.rpartition("/")[0]].append(own)
    return list(map(statistics.fmean, groups.values()))


@dataclass(frozen=True)
class Pattern:
    """The episodes that score `at_least` on `term` and contain `text`, and that score `under` that much on `other`."""

    term: str
    at_least: float
    text: str = ""
    other: str | None = None
    under: float = 0.0
    is_word: bool = False
    """Whether `text` has to stand as a whole word."""

    def is_in(self, text: str) -> bool:
        return bool(re.search(rf"(?<!\w){re.escape(self.text)}(?!\w)", text)) if self.is_word else self.text in text

    def fits(self, episode: Seen) -> bool:
        own, other = episode.scores.get(self.term), episode.scores.get(self.other or "")
        is_under = self.other is None or (other is not None and other < self.under)
        return own is not None and own >= self.at_least and is_under and self.is_in(episode.text)

    def share(self, episodes: Sequence[Seen]) -> float:
        return sum(map(self.fits, episodes)) / len(episodes)


@dataclass
class Finding:
    """What a test has found. The watch adds its history, and so makes it an alarm."""

    kind: str
    term: str
    message: str
    example: str
    episode: Seen
    pattern: Pattern | None
    """None where only grading again tells which episodes use the hack."""
