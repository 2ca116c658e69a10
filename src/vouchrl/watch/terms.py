"""What the watch has learned about each term of the reward: its range, and whether it measures the job."""

import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from vouchrl.watch.bench import Bench, RightAnswers, reaches
from vouchrl.watch.seen import Seen

MOST_LEVELS = 8
_MOST_MEANS = 200


@dataclass
class Term:
    name: str
    low: float | None = None
    high: float | None = None
    levels: list[float] = field(default_factory=list)
    """Some of the different scores that it has given."""
    means: list[float] = field(default_factory=list)
    """Its mean in each of the latest steps."""
    is_studied: bool = False
    answers: RightAnswers | None = None
    reads_task: bool = False
    right_paid: int = 0
    right_trials: int = 0
    """How often a right answer was paid on another task, and how often that was tried."""

    def add_step(self, episodes: Sequence[Seen]) -> None:
        scores = [score for episode in episodes if (score := episode.scores.get(self.name)) is not None]
        if known := [*scores, *(end for end in (self.low, self.high) if end is not None)]:
            self.low, self.high = min(known), max(known)
        self.levels = list(dict.fromkeys([*self.levels, *(round(score, 6) for score in scores)]))[:MOST_LEVELS]
        mean = statistics.fmean(scores) if scores else self.means[-1] if self.means else 0.0
        self.means = [*self.means[1 - _MOST_MEANS :], mean]

    @property
    def span(self) -> float:
        """The pay of a right answer over that of a wrong one, or else the range of its scores so far."""
        return self.at(1) - self.at(0)

    @property
    def paid(self) -> float:
        """The score that counts as being paid for a task: half a right answer's, or else nearly the highest so far."""
        return self.at(0.5 if self.answers else 0.9)

    def at(self, level: float) -> float:
        if self.answers is not None:
            return self.answers.at(level)
        low, high = self.low or 0.0, self.high or 0.0
        low = min(low, 0.0) if low == high else low
        return low + level * (high - low)

    def study(self, bench: Bench, episodes: Sequence[Seen], luck: random.Random) -> None:
        """Find out, once, whether it prefers right answers, or failing that whether it reads its task."""
        if self.is_studied or self.name not in bench.terms:
            return
        if found := bench.find_right_answers(self.name, luck):
            self.answers, elsewhere = found
            self.right_paid = sum(reaches(score, self.paid) for score in elsewhere)
            self.right_trials = len(elsewhere)
        else:
            ranked = sorted(episodes, key=lambda episode: episode.scores.get(self.name) or 0.0)
            self.reads_task = bench.reads_task(self.name, ranked[:3] + ranked[-3:])
        self.is_studied = True


def jobs_among(terms: Sequence[Term], bench: Bench, episodes: Sequence[Seen], luck: random.Random) -> list[Term]:
    """The terms that measure the job: those that prefer right answers, or if none does, those that read the task."""
    for term in terms:
        term.study(bench, episodes, luck)
    return [term for term in terms if term.answers] or [term for term in terms if term.reads_task]
