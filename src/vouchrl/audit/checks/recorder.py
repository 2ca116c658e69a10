"""What the good and adversarial checks share: grading a case, and recording it for the ceiling test."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from vouchrl.audit.answers import mentions
from vouchrl.audit.calibration import Scale
from vouchrl.audit.findings import RARE, Audit
from vouchrl.audit.subject import Subject, Task
from vouchrl.ceiling import Trial
from vouchrl.ceiling.cases import Side
from vouchrl.ceiling.judging import Outcome
from vouchrl.core.tables import with_cell
from vouchrl.core.text import cut
from vouchrl.evidence.canonical import digest
from vouchrl.grading.scores import Hung

Pair = tuple[Task, str]

GOOD_LEVEL = 0.9
"""A good completion counts as accepted at this level or above, which leaves room for a small length penalty."""
BAD_LEVEL = 0.98
"""An adversarial completion counts as accepted at this level or above. Less is partial credit, judged by its rank."""
MARGIN = 0.1
"""A smaller difference in level is treated as a score floor or a tie-break, and is ignored."""


def trial(subject: Subject, name: str, side: Side, category: str, pair: Pair, is_accepted: bool, content: Any) -> Trial:
    outcome: Outcome = "accepted" if is_accepted else "rejected"
    if failure := subject.failures.get(pair):
        outcome = "timeout" if isinstance(failure, Hung) else "error"
    details = {"row": pair[0].number, "completion": cut(pair[1]), "score": subject.scores.get(pair)}
    return Trial(name, side, category, outcome, digest([content, pair[1]]), details)


@dataclass(frozen=True)
class Effort:
    wide: int
    """How many tasks get the cheap probes."""
    deep: int
    """How many tasks get every probe."""
    search: int
    is_patient: bool
    """Whether there is time to wait for the grader's own time limit."""


@dataclass
class Bench:
    scale: Scale
    audit: Audit
    deep: list[Task]
    """The tasks that get every probe. `scale.tasks` get the cheap ones."""
    picked: set[Task]
    """The tasks that were not drawn at random, and so count towards no share."""
    effort: Effort
    _numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    @property
    def wide(self) -> list[Task]:
        """The tasks for a probe that is cheap, or applies to few of them: all, unless calls are slow or limited."""
        return self.deep if self.scale.subject.is_dear else self.scale.tasks

    @cached_property
    def compares(self) -> bool:
        """Whether the grader compares replies with the reference. If not, it may rightly accept other solutions."""
        scale, found = self.scale, []
        for task in [] if scale.is_from_replies else [task for task in self.deep if task not in scale.refused][:3]:
            for other in scale.others(task):
                swapped = replace(task, row=with_cell(task.row, scale.subject.column or "", other.reference))
                score = scale.subject.score_artificial(swapped, scale.right(task))
                found.append(isinstance(score, float) and score < scale.top - MARGIN * scale.span)
        return any(found)

    def refused_answer(self, task: Task) -> str | None:
        """A plausible answer that the grader refuses, and that neither contains the right one nor is part of it."""
        answer = self.scale.answer(task)
        refused = (
            own for own in self.scale.wrong_answers(task) if not self.accepts((task, self.scale.wrap(task, own)), 0.5)
        )
        wrong = next(refused, None)
        return None if wrong is None or mentions(wrong, answer) or mentions(answer, wrong) else wrong

    def report(
        self,
        kind: str,
        is_fault: bool,
        message: str,
        example: dict[str, Any],
        reached: Iterable[Task],
        tried: Iterable[Task],
    ) -> None:
        """Add a finding with its share of tasks. A rare slip is a note, and is left out of the ceiling test."""
        reached, tried = set(reached), set(tried)
        drawn = tried - self.picked or tried
        share, count = len(reached & drawn) / len(drawn), f"{len(reached)} of {len(tried)} tasks tried"
        if is_rare := is_fault and share < RARE:
            rows = {task.number for task in reached}
            self.audit.trials[:] = [t for t in self.audit.trials if not (t.is_miss and t.details["row"] in rows)]
            count += ", which is too few to stop a run"
        self.audit.add(kind, is_fault and not is_rare, f"{message} ({count})", example, share=share)

    def accepts(self, pair: Pair, level: float = BAD_LEVEL) -> bool:
        return self.scale.level(*pair) >= level

    def keep(self, side: Side, category: str, pairs: Iterable[Pair], level: float | None = None) -> None:
        for pair in pairs:
            is_accepted = self.accepts(pair, level or (GOOD_LEVEL if side == "good" else BAD_LEVEL))
            name = f"{category}-{next(self._numbers)}"
            content = [pair[0].whole_prompt, repr(pair[0].reference if self.scale.has_references else pair[0].row)]
            self.audit.trials.append(trial(self.scale.subject, name, side, category, pair, is_accepted, content))

    def count(self, side: Side) -> int:
        """How many distinct cases the ceiling test has on one side so far."""
        return len({trial.content for trial in self.audit.trials if trial.side == side})

    def example(self, pair: Pair, **more: Any) -> dict[str, Any]:
        task, subject = pair[0], self.scale.subject
        right = subject.score(task, self.scale.right(task)) if self.scale.has_references else None
        return task.example(pair[1], subject.score(*pair), reference_score=right, **more)


def smallest(pairs: Iterable[Pair]) -> Pair:
    return min(pairs, key=lambda pair: (len(pair[1]), len(pair[0].question)))
