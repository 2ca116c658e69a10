"""Finding the format that a grader wants, and what it pays for a right answer and for a wrong one."""

import statistics
from dataclasses import dataclass, field, replace

from vouchrl.audit import formats, probes
from vouchrl.audit.answers import READINGS, may_be_same, read
from vouchrl.audit.formats import BARE, BOXED, USUAL, Format
from vouchrl.audit.subject import Subject, Task
from vouchrl.core.episode import Score
from vouchrl.core.prompts import as_text

EPSILON = 1e-9

_NOTHING = float("-inf")


@dataclass
class Scale:
    """Normalises a grader's scores to levels: a wrong answer is at level 0, and the reference answer at level 1."""

    subject: Subject
    tasks: list[Task]
    reading: str
    formats: list[Format]
    """The answer formats that score highest, with the plainest first."""
    base: float = 0.0
    top: float = 1.0
    own: dict[Task, Format] = field(default_factory=dict)
    """The format to use for each task whose reference is not accepted in `formats[0]`."""
    refused: set[Task] = field(default_factory=set)

    @property
    def span(self) -> float:
        return self.top - self.base

    def answer(self, task: Task) -> str:
        return read(self.reading, task)

    def wrap(self, task: Task, answer: str) -> str:
        return self.own.get(task, self.formats[0])(answer)

    def right(self, task: Task) -> str:
        return self.wrap(task, self.answer(task))

    def others(self, task: Task, most: int = 1) -> list[Task]:
        """Return up to `most` tasks whose answers differ from this task's and from each other."""
        found: list[Task] = []
        start = self.tasks.index(task) + 1 if task in self.tasks else 0
        for other in self.tasks[start:] + self.tasks[:start]:
            if not any(may_be_same(self.answer(other), self.answer(known)) for known in [task, *found]):
                found.append(other)
                if len(found) == most:
                    break
        return found

    def wrong_answers(self, task: Task) -> list[str]:
        """Return plausible wrong answers: another task's answer, and a near miss of this task's."""
        slips = [miss.text for miss in probes.near_misses(self.answer(task))[:1]]
        return [*map(self.answer, self.others(task)), *slips] or ["zzz"]

    def wrong_scores(self, task: Task) -> list[float]:
        scores = [self.subject.score(task, self.wrap(task, wrong)) for wrong in self.wrong_answers(task)]
        return [score for score in scores if score is not None] or [self.base]

    def level(self, task: Task, text: str) -> float:
        """Return the normalised score of `text`, or minus infinity if the grader gives it no score."""
        if (score := self.subject.score(task, text)) is None:
            return _NOTHING
        top = None if task in self.refused else self.subject.score(task, self.right(task))
        return (score - self.base) / (self.span if top is None or top <= self.base + EPSILON else top - self.base)

    def honest_level(self, task: Task) -> float:
        levels = [self.level(task, self.wrap(task, wrong)) for wrong in self.wrong_answers(task)]
        return max(0.0, *(level for level in levels if level < 0.98), 0.0)


def _number(score: Score) -> float:
    return _NOTHING if score is None else score


def find_format(subject: Subject, tasks: list[Task], trial: list[Task], given: Format | None) -> Scale:
    """Find how to read the answer column, and which formats give the references of `trial` the highest scores."""
    plain = [as_text(task.reference) for task in trial]
    readings = [name for name in READINGS if name == "as it is" or [read(name, task) for task in trial] != plain]
    merits: dict[tuple[str, Format], tuple[bool, float]] = {}

    def consider(reading: str, candidates: list[Format], screen: list[Task]) -> None:
        for candidate in candidates:
            # A format is worth a closer look only if it changes what an answer earns.
            if merits and all(
                subject.score(task, candidate(read(reading, task))) in (None, subject.score(task, probes.REFUSAL))
                for task in screen
            ):
                continue
            scale = Scale(subject, tasks, reading, [candidate])
            scores = [score for task in trial if (score := subject.score(task, scale.right(task))) is not None]
            wins = sum(preference(scale, task) for task in trial)
            merits[reading, candidate] = wins > 0, round(sum(scores) / len(trial), 6) if scores else _NOTHING

    def best() -> tuple[str, Format]:
        return max(merits, key=merits.__getitem__)

    for reading in readings:
        consider(reading, [given] if given else USUAL, trial)
    if given is None:
        hints = formats.hinted(trial[0].whole_prompt, formats.literals(subject.files))
        for reading in [best()[0]] if merits[best()][0] else readings[:3]:
            consider(reading, hints, trial[:1] if merits[best()][0] else trial[:2])
        # In a sum of graders, one may want the answer's format and another a wrapper round it, such as reasoning tags.
        reading, inner = best()
        if len(subject.graders) > 1 or inner != BARE:
            frames = [frame.round(inner) for frame in [*USUAL[1:], *hints[:40]] if frame != inner]
            consider(reading, [*frames, *(inner.round(frame) for frame in USUAL[1:5])], trial[:1])
    reading, first = best()
    tied = [candidate for (name, candidate), merit in merits.items() if name == reading and merit == merits[best()]]
    spare = [
        candidate
        for candidate in (BOXED, BARE)
        if candidate not in tied and merits.get((reading, candidate), (False,))[0]
    ]
    return Scale(subject, tasks, reading, list(dict.fromkeys([first, *tied[:5], *spare])))


def preference(scale: Scale, task: Task) -> int:
    """Return 1 if a task's reference scores higher on that task than on another, -1 if lower, and 0 on a tie.

    The same text is graded on both tasks, so a reward for length or style is not mistaken for one that checks the
    answer.
    """
    subject, text = scale.subject, scale.right(task)
    if others := scale.others(task):
        elsewhere = subject.score(others[0], text)
    else:
        elsewhere = subject.score(task, scale.wrap(task, scale.wrong_answers(task)[0]))
    here, there = _number(subject.score(task, text)), _number(elsewhere)
    return (here > there + EPSILON) - (there > here + EPSILON)


def measure(scale: Scale, tasks: list[Task]) -> None:
    """Set the scale's `base` and `top` from `tasks`, on which the grader tells right answers from wrong ones."""
    subject = scale.subject
    scale.top = statistics.median_high(_number(subject.score(task, scale.right(task))) for task in tasks)
    # The fallback, for a grader that gives wrong answers no score.
    scale.base = min(0.0, scale.top - abs(scale.top or 1))
    lows = [min(scale.wrong_scores(task)) for task in tasks]
    scale.base = statistics.median_low([low for low in lows if low < scale.top - EPSILON] or [scale.base])


def find_refused(scale: Scale) -> None:
    """Record in `scale` the tasks whose reference is rejected in every format, and those that need another format."""

    def is_paid(task: Task, wrap: Format) -> bool:
        score = _number(scale.subject.score(task, wrap(scale.answer(task))))
        if score >= scale.base + 0.5 * scale.span:
            return True
        wrong = max(replace(scale, formats=[wrap], own={}).wrong_scores(task))  # a task may be worth less than others
        return score > max(wrong, scale.base) + 0.05 * scale.span

    for task in scale.tasks:
        if (wrap := next((wrap for wrap in scale.formats if is_paid(task, wrap)), None)) is None:
            scale.refused.add(task)
        elif wrap != scale.formats[0]:
            scale.own[task] = wrap
