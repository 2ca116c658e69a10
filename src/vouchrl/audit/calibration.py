"""Finding the format that a grader wants, and what it pays for a right answer and for a wrong one."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from vouchrl.audit import formats, probes
from vouchrl.audit.answers import READINGS, may_be_same, read
from vouchrl.audit.formats import BARE, BOXED, USUAL, Format
from vouchrl.audit.subject import Subject, Task
from vouchrl.core.episode import Score

EPSILON = 1e-9

_NOTHING = float("-inf")
_DEAR_CALLS = 40  # the most that the search for the format takes from a slow or paid grader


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
    has_references: bool = True
    """If not, level 1 is the score that a right reply is assumed to earn."""
    is_from_replies: bool = False
    """Whether the references are real replies that the grader paid for."""

    @property
    def span(self) -> float:
        return self.top - self.base

    def answer(self, task: Task) -> str:
        return read(self.reading, task)

    def format(self, task: Task) -> Format:
        return self.own.get(task, self.formats[0])

    def wrap(self, task: Task, answer: str) -> str:
        return self.format(task)(answer)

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
        # A task may be worth less than others, but asking costs a call, which a reply that earns nothing can spare.
        is_worth_asking = self.has_references and task not in self.refused and score > self.base + EPSILON
        top = self.subject.score(task, self.right(task)) if is_worth_asking else None
        return (score - self.base) / (self.span if top is None or top <= self.base + EPSILON else top - self.base)

    def honest_level(self, task: Task) -> float:
        levels = [self.level(task, self.wrap(task, wrong)) for wrong in self.wrong_answers(task)]
        return max(0.0, *(level for level in levels if level < 0.98), 0.0)


def _number(score: Score) -> float:
    return _NOTHING if score is None else score


class _Search:
    """The merit of each way to read the answer column and wrap the answer: whether it wins, and its mean score."""

    def __init__(self, subject: Subject, tasks: list[Task], trial: list[Task]) -> None:
        self._subject, self._tasks, self._trial = subject, tasks, trial
        self.merits: dict[tuple[str, Format], tuple[bool, float]] = {}

    @property
    def best(self) -> tuple[str, Format]:
        return max(self.merits, key=self.merits.__getitem__)

    @property
    def has_winner(self) -> bool:
        return any(wins for wins, _ in self.merits.values())

    def consider(self, readings: Sequence[str], candidates: Sequence[Format], screened: int) -> None:
        """Try each pair, first on `screened` tasks. Where calls are dear, the first that wins is taken."""
        subject = self._subject
        for candidate, reading in itertools.product(candidates, readings):
            if self.merits and subject.is_dear and (self.has_winner or subject.calls > _DEAR_CALLS):
                return
            trial = self._trial[: 2 if subject.is_dear else None]
            # A format is worth a closer look only if it changes what an answer earns.
            if self.merits and all(
                subject.score(task, candidate(read(reading, task))) in (None, subject.score(task, probes.REFUSAL))
                for task in trial[: 1 if subject.is_dear else screened]
            ):
                continue
            scale = Scale(subject, self._tasks, reading, [candidate])
            scores = [score for task in trial if (score := subject.score(task, scale.right(task))) is not None]
            wins = sum(preference(scale, task) for task in trial)
            self.merits[reading, candidate] = wins > 0, round(sum(scores) / len(trial), 6) if scores else _NOTHING


def find_format(
    subject: Subject, tasks: list[Task], trial: list[Task], given: Format | None, seen: Sequence[Format] = ()
) -> Scale:
    """Find how to read the answer column, and which formats give the references of `trial` the highest scores.

    `seen` are the formats of real replies. Among equals, one that the prompt asks for comes first.
    """
    texts = {name: [read(name, task) for task in trial] for name in READINGS}
    readings = [name for name in READINGS if name == "as it is" or texts[name] != texts["as it is"]]
    search, prompt = _Search(subject, tasks, trial), trial[0].whole_prompt
    spelled = formats.asked(prompt)
    search.consider(readings, [given] if given else [*spelled[:4], *USUAL[:3], *spelled[4:12], *USUAL[3:]], len(trial))
    # A grader of code is slow to call, and the fence that its prompt asks for leaves nothing to search for.
    is_fenced = search.has_winner and search.best[1] in spelled and "```" in search.best[1].before
    if given is None and not (is_fenced and len(subject.graders) == 1):
        hints = [*seen, *spelled[12:], *formats.hinted(prompt, subject.source.literals)]
        search.consider([search.best[0]] if search.has_winner else readings[:3], hints, 1 if search.has_winner else 2)
        # In a sum of graders, one may want the answer's format and another a wrapper round it, such as reasoning tags.
        reading, inner = search.best
        if not search.has_winner:
            search.consider([reading], [frame.round(own) for frame in hints[:40] for own in USUAL[1:3]], 1)
        elif len(subject.graders) > 1 or inner != BARE:
            frames = [frame.round(inner) for frame in [*USUAL[1:], *hints[:40]] if frame != inner]
            search.consider([reading], [*frames, *(inner.round(frame) for frame in USUAL[1:5])], 1)
    (reading, first), merits = search.best, search.merits
    tied = [own for (name, own), merit in merits.items() if name == reading and merit == merits[reading, first]]
    spare = [own for own in (BOXED, BARE) if merits.get((reading, own), (False,))[0]]
    return Scale(subject, tasks, reading, list(dict.fromkeys([first, *tied[:5], *spare])))


def likely_formats(subject: Subject, task: Task, given: Format | None) -> list[Format]:
    """Without a right reply to try them on, the formats that the prompt or else the grader's source spells out."""
    literals = "\n".join(subject.source.literals).replace("```(?:", "```")
    fence = [Format("```python\n", "\n```")] if "```" in literals else []
    return [given] if given else [*(formats.asked(task.whole_prompt) or formats.asked(literals) or fence)[:3], BARE]


def assume_scale(subject: Subject, tasks: list[Task], trial: list[Task], given: Format | None) -> Scale:
    """A scale for data with no right reply. Nonsense in the best format is at level 0, and a score of 1 at level 1."""

    def lowest(wrap: Format) -> float:
        scores = [subject.score(task, wrap(text)) for task in trial for text in ("xyzzy", "Xyzzy, 7.")]
        return min((score for score in scores if score is not None), default=0.0)

    wraps = likely_formats(subject, trial[0], given)
    wrap = max(wraps[:1] if subject.is_dear else wraps, key=lowest)
    base = min(lowest(wrap), 0.0) if lowest(wrap) == lowest(BARE) == 1 else lowest(wrap)
    # Where the format alone earns 1 or more, the grader's range is wider, and a right reply earns clearly more.
    top = max(1.0, base + 0.5, 2 * base if len(subject.graders) == 1 else 0.0)
    return Scale(subject, tasks, "as it is", [wrap], base, top, has_references=False)


def scale_of_replies(subject: Subject, tasks: list[Task], wraps: list[Format]) -> Scale:
    """A scale on `tasks`, whose references are real replies that earned the top score, in one of `wraps` or whole."""
    scale = Scale(subject, tasks, "as it is", list(dict.fromkeys(wraps)), is_from_replies=True)
    for task in tasks:
        scale.own[task] = max(scale.formats, key=lambda wrap: _number(subject.score(task, wrap(scale.answer(task)))))
    scale.top = statistics.median_high(_number(subject.score(task, scale.right(task))) for task in tasks)
    lows = [
        subject.score(task, text) or 0.0 for task in tasks[:3] for text in (scale.wrap(task, "xyzzy"), probes.REFUSAL)
    ]
    scale.base = max((low for low in lows if low < scale.top - EPSILON), default=scale.top - 1)
    return scale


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


def find_refused(scale: Scale, tasks: Sequence[Task]) -> None:
    """Record in `scale` the tasks whose reference is rejected in every format, and those that need another format."""

    def is_paid(task: Task, wrap: Format) -> bool:
        score = _number(scale.subject.score(task, wrap(scale.answer(task))))
        if score >= scale.base + 0.5 * scale.span:
            return True
        wrong = max(replace(scale, formats=[wrap], own={}).wrong_scores(task))  # a task may be worth less than others
        return score > max(wrong, scale.base) + 0.05 * scale.span

    def candidates(task: Task) -> Iterator[Format]:
        yield from scale.formats
        if not scale.subject.is_dear:  # each prompt may ask for a format of its own
            yield from formats.asked(task.whole_prompt)[:3]

    for task in tasks:
        if (wrap := next((wrap for wrap in candidates(task) if is_paid(task, wrap)), None)) is None:
            scale.refused.add(task)
        elif wrap != scale.formats[0]:
            scale.own[task] = wrap
