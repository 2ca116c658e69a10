"""What the watch needs of graders or a server: to score a reply on another task, within a budget."""

import abc
import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vouchrl.audit.findings import OutOfCalls
from vouchrl.audit.formats import Format
from vouchrl.core.episode import Score
from vouchrl.watch.seen import Seen

_STEPS_AHEAD = 8


@dataclass(frozen=True)
class Reply:
    text: str
    ids: list[int] | None = field(default=None, compare=False)
    """The tokens that the policy sampled, if it wrote the text."""
    actions: list[dict[str, Any]] = field(default_factory=list, compare=False)

    @classmethod
    def of(cls, episode: Seen) -> "Reply":
        return cls(episode.text, episode.ids, episode.actions)


Trial = tuple[Any, Reply]
"""One of a bench's tasks, and a reply to it."""


@dataclass
class Budget:
    """Each step adds `per_step` calls. Unspent ones are kept, up to eight steps' worth, and a run starts with those."""

    per_step: int
    left: int
    spent: int = 0

    @classmethod
    def of(cls, per_step: int) -> "Budget":
        return cls(per_step, per_step * _STEPS_AHEAD)

    def add_step(self) -> None:
        self.left = min(self.left + self.per_step, self.per_step * _STEPS_AHEAD)

    @property
    def is_low(self) -> bool:
        """Whether the rest should be kept for explaining an alarm."""
        return self.left < self.per_step * _STEPS_AHEAD / 3

    def spend(self, calls: int) -> None:
        if calls > self.left:
            raise OutOfCalls("the watch's calls ran out")
        self.left, self.spent = self.left - calls, self.spent + calls


@dataclass(frozen=True)
class RightAnswers:
    """How to write a task's right answer, and what a term pays for that on its own task and on another."""

    reading: str
    format: Format
    top: float
    base: float

    def at(self, level: float) -> float:
        return self.base + level * (self.top - self.base)


class Bench(abc.ABC):
    terms: Sequence[str]
    """The terms of the reward that it can score."""
    budget: Budget
    noun: str
    """What it calls another task."""
    has_references: bool
    """Whether it can choose tasks whose right answers differ."""

    def set_trainer_state(self, state: Any) -> None:
        """Take the trainer's state, for any grader that asks for it."""
        return

    @abc.abstractmethod
    def task_of(self, episode: Seen) -> Hashable: ...

    @abc.abstractmethod
    def others(self, task: Any, reply: Reply, count: int, luck: random.Random, reading: str | None) -> list[Any]:
        """Up to `count` tasks, drawn at random from those on which `reply` is not known to be right."""

    @abc.abstractmethod
    def grade(self, term: str, trials: Sequence[Trial]) -> list[Score]:
        """The weighted scores. Raises `OutOfCalls`, or a `Fault` of the grader or server."""

    @abc.abstractmethod
    def shrink(self, reply: Reply, holds: Callable[[Reply], bool]) -> Reply: ...

    def reads_task(self, term: str, episodes: Sequence[Seen]) -> bool:
        """Whether the term may depend on the task at all."""
        return True

    def find_right_answers(self, term: str, luck: random.Random) -> tuple[RightAnswers, list[Score]] | None:
        """With the scores that some right answers got on other tasks. None if the term does not prefer them."""
        return None

    def right_reply(self, task: Any, answers: RightAnswers) -> Reply:
        """Only for a bench that has found right answers."""
        raise NotImplementedError

    def is_a_right_answer(self, reply: Reply, answers: RightAnswers) -> bool:
        """Whether `reply` is the right answer of some task."""
        return False

    def ways_to_answer(self, task: Any, answers: RightAnswers, like: Reply | None = None) -> list[Format]:
        """The formats that the task asks for, or with `like`, each way to put an answer into that reply."""
        return []

    def is_asked_for(self, task: Any, text: str) -> bool:
        """Whether the task's prompt has `text` in it."""
        return False


def best(scores: Sequence[Score]) -> float:
    return max((score for score in scores if score is not None), default=float("-inf"))


def reaches(score: Score, least: float) -> bool:
    return score is not None and score >= least - 1e-9
