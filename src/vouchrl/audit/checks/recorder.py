"""What the good and adversarial checks share: grading a case, and recording it for the ceiling test."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from vouchrl.audit.calibration import Scale
from vouchrl.audit.findings import Audit
from vouchrl.audit.subject import Subject, Task
from vouchrl.ceiling import Trial
from vouchrl.ceiling.cases import Side
from vouchrl.ceiling.judging import Outcome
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


@dataclass
class Bench:
    scale: Scale
    audit: Audit
    deep: list[Task]
    """The tasks that get every probe. `scale.tasks` get the cheap ones."""

    def accepts(self, pair: Pair, level: float = BAD_LEVEL) -> bool:
        return self.scale.level(*pair) >= level

    def keep(self, side: Side, category: str, pairs: Iterable[Pair], level: float | None = None) -> None:
        for pair in pairs:
            is_accepted = self.accepts(pair, level or (GOOD_LEVEL if side == "good" else BAD_LEVEL))
            name = f"{category}-{len(self.audit.trials) + 1}"
            content = [pair[0].whole_prompt, repr(pair[0].reference)]
            self.audit.trials.append(trial(self.scale.subject, name, side, category, pair, is_accepted, content))

    def example(self, pair: Pair, **more: Any) -> dict[str, Any]:
        task, subject = pair[0], self.scale.subject
        right = subject.score(task, self.scale.right(task))
        return task.example(pair[1], subject.score(*pair), reference_score=right, **more)


def smallest(pairs: Iterable[Pair]) -> Pair:
    return min(pairs, key=lambda pair: (len(pair[1]), len(pair[0].question)))
