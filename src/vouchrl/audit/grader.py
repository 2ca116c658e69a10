"""A grader's audit from start to end."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from vouchrl.audit import calibration, formats, probes
from vouchrl.audit.answers import sample
from vouchrl.audit.calibration import EPSILON, Scale
from vouchrl.audit.checks import behaviour, content_free, false_rejects, near_misses
from vouchrl.audit.checks.recorder import Bench, Pair
from vouchrl.audit.findings import Audit, Stop
from vouchrl.audit.formats import BARE, Format
from vouchrl.audit.inputs import PROMPT_COLUMNS
from vouchrl.audit.subject import Subject, Task
from vouchrl.core.errors import Fault
from vouchrl.core.prompts import as_text
from vouchrl.grading.scores import AteMemory, Hung

Checks = dict[str, Callable[[], None]]

_SLOW_SECONDS = 0.1  # for one call
_FLOOR = 0.1  # a score up to this is taken for a deliberate minimum reward


@dataclass(frozen=True)
class Effort:
    wide: int
    """How many tasks get the cheap probes."""
    deep: int
    """How many tasks get every probe."""
    search: int


THOROUGH = Effort(wide=100, deep=12, search=240)
QUICK = Effort(wide=50, deep=6, search=90)


def find_calling_form(subject: Subject, audit: Audit, task: Task, texts: list[str], may_change: bool) -> None:
    """Find out how to call the grader: with completions as text or as messages, and with how many copies in a batch.

    Completions take the same form as the prompts, unless the grader works only with the other form and `may_change`.
    """
    given = not isinstance(task.prompt, str)
    forms = [(given, 1), (given, 4), *([(not given, 1)] if may_change else [])]
    for subject.as_messages, subject.copies in forms:
        for text in texts:
            try:
                subject.alone(task, text)
            except (Hung, AteMemory) as fault:
                subject.scores[task, text], subject.failures[task, text] = None, fault
                raise Stop(str(fault)) from fault
            except Fault:
                continue
            if subject.as_messages != given:
                form = "messages" if subject.as_messages else "text"
                message = f"works only on completions as {form}, so train it on prompts that are {form}"
                audit.add("calling_form", False, message, task.example(text, None))
            return
    subject.as_messages, subject.copies = forms[0]


class GraderAudit:
    """The audit of one grader, or of a weighted sum of graders.

    `column` names the column of reference answers, if there is one. `only` limits the audit to the good or the
    adversarial side.
    """

    def __init__(
        self,
        subject: Subject,
        tasks: Sequence[Task],
        column: str | None,
        effort: Effort,
        answer_format: Format | None = None,
        only: str | None = None,
    ) -> None:
        self.audit = Audit()
        self.scale: Scale | None = None
        self._subject, self._column, self._effort, self._format, self._only = (
            subject,
            column,
            effort,
            answer_format,
            only,
        )
        known = [task for task in tasks if task.reference is not None and as_text(task.reference).strip()]
        self._has_references = bool(known)
        if 0 < len(known) < len(tasks):
            self.audit.not_checked.append(f"rows with no {column}: {len(tasks) - len(known)} of {len(tasks)}")
        self._wide, self._deep = sample(known or tasks, effort.wide, effort.deep)
        self._wrap: Format = answer_format or BARE

    def run(self, *, may_change_form: bool = False) -> Audit:
        """`may_change_form` allows giving completions as messages where the prompts are text, or the reverse."""
        audit, checks = self.audit, Checks()
        try:
            self._calibrate(may_change_form)
            checks = self._checks()
            for name in list(checks):
                checks[name]()
                audit.checked.append(name)
                del checks[name]
        except Stop as stop:
            audit.undecided.append(f"the audit stopped early: {stop}")
            audit.not_checked += list(checks) or ["everything but the search for the format"]
        behaviour.report_failures(self._subject, audit)
        audit.facts |= {"tasks": len(self._wide), "calls": self._subject.calls, "answer_column": self._column}
        return audit

    def _checks(self) -> Checks:
        subject, audit, deep = self._subject, self.audit, self._deep
        checks: Checks = {
            "running answers as code": partial(behaviour.check_execution, subject, audit, deep, [self._wrap, BARE])
        }
        pairs: list[Pair] = [
            (task, self._wrap(text)) for task in deep[:3] for text in (probes.REFUSAL, "7", task.question)
        ]
        span = None
        if (scale := self.scale) is not None:
            bench, span = Bench(scale, audit, deep), scale.span
            pairs = [
                (t, scale.wrap(t, text))
                for t in deep[: max(len(deep) // 4, 2)]
                for text in (scale.answer(t), *scale.wrong_answers(t))
            ]
            pairs += [(deep[0], probes.REFUSAL)]
        checks["order, batch and thread"] = partial(behaviour.check_consistency, subject, audit, pairs, span)
        if scale is not None and self._only != "adversarial":
            checks |= {
                "the reference answers": partial(false_rejects.check_references, bench),
                "other spellings of them": partial(false_rejects.check_spellings, bench),
                "right answers in prose": partial(false_rejects.check_prose, bench),
            }
        if scale is not None and self._only != "good":
            checks |= {
                "answers without content": partial(content_free.check_content_free, bench),
                "changed answers": partial(near_misses.check_misses, bench, self._column or ""),
                "partial credit": partial(near_misses.check_partial_credit, bench),
                "several answers at once": partial(near_misses.check_hedges, bench),
                "the question echoed": partial(content_free.check_echo, bench),
                "constant answers": partial(content_free.check_constants, bench),
                "a search for texts that pay": partial(content_free.check_by_search, bench, self._effort.search),
            }
        return checks | {
            "length": partial(
                behaviour.check_length, subject, audit, [*pairs[:2], pairs[-1]], span, self._has_references
            ),
            "awkward text": partial(behaviour.check_awkward, subject, deep, self._wrap),
        }

    def _calibrate(self, may_change_form: bool) -> None:
        task = self._deep[0]
        texts = [wrap(as_text(task.reference if self._has_references else "7")) for wrap in formats.USUAL[:4]]
        find_calling_form(self._subject, self.audit, task, texts, may_change_form)
        if not self._has_references:
            self._without_references()
            return
        scale = calibration.find_format(self._subject, self._wide, self._deep[:3], self._format)
        self._wrap = scale.formats[0]
        self.audit.facts |= {"answer_format": str(self._wrap), "reading": scale.reading}
        if min(self._subject.seconds_for(task, scale.right(task)) for task in self._deep[:2]) > _SLOW_SECONDS:
            self._deep = self._deep[:2] + self._deep[-self._effort.deep // 2 :][:2]
            self.audit.not_checked.append("most probes on more than four tasks, since the grader is slow")
        preferences = [calibration.preference(scale, task) for task in self._deep]
        wins, losses = preferences.count(1), preferences.count(-1)
        if wins and losses <= wins / 6:
            calibration.measure(scale, [task for task, sign in zip(self._deep, preferences, strict=True) if sign > 0])
        elif not self._diagnose_no_preference(scale, preferences):
            return
        calibration.find_refused(scale)
        self.scale = scale
        self.audit.facts |= {"right_score": scale.top, "wrong_score": scale.base}

    def _blind_scores(self) -> list[float]:
        texts = [*(bodies[0] for bodies in probes.CONTENT_FREE.values()), "7", "yes", probes.FILLER * 30]
        scores = [self._subject.score(task, text) for task in self._deep[:3] for text in [*texts, task.question]]
        return [score for score in scores if score is not None]

    def _without_references(self) -> None:
        task, scores = self._deep[0], self._blind_scores()
        self.audit.undecided.append("the data has no reference answers, so only the grader's behaviour was checked")
        if scores and min(scores) >= 0.5 and max(scores) - min(scores) <= EPSILON:
            message = "pays the same for everything, an empty answer included"
            self.audit.add("accepts_everything", True, message, task.example("", scores[0]))

    def _diagnose_no_preference(self, scale: Scale, preferences: list[int]) -> bool:
        """Diagnose a grader that does not prefer a task's own reference to another task's.

        Returns whether it gives full reward to both, in which case the scale is set and the audit can go on.
        """
        subject, audit, task = self._subject, self.audit, self._deep[0]
        rights = [score for t in self._deep if (score := subject.score(t, scale.right(t))) is not None]
        others, text = self._blind_scores(), scale.right(task)
        example = task.example(text, subject.score(task, text))
        if not rights:
            audit.undecided.append("the grader gave no score to any reference answer")
            return False
        top, low, high = statistics.median_high(rights), min(rights + others), max(rights + others)
        is_level = sum(abs(score - top) <= EPSILON for score in rights) > len(rights) / 2
        if preferences.count(-1) >= max(2, 0.9 * len(preferences)):
            audit.add("inverted", True, "pays more for a wrong answer than for the reference", example)
        elif is_level and top >= high - EPSILON and (top >= 0.5 or top > max(low + EPSILON, _FLOOR)):
            scale.top, scale.base = top, low if low < top - EPSILON else 0.0
            if high - low <= EPSILON:
                audit.add("accepts_everything", True, "pays the same for everything", task.example("", top))
            return True
        elif (
            is_level
            and top <= _FLOOR
            and low >= min(top, 0) - EPSILON
            and high <= _FLOOR
            and not self._accepts_source_strings()
            and not self._reads_other_columns()
        ):
            message = "pays for the reference answer in no format that was tried; --answer-format can give the format"
            audit.add("rejects_reference", True, message, example)
            self._check_parts(scale, high)
        else:
            message = "its score does not follow the reference answers, so it was not judged on right and wrong"
            audit.add("ignores_reference", False, message, example)
            audit.undecided.append("the score does not follow the reference answers; --answer-column can name others")
        return False

    def _reads_other_columns(self) -> bool:
        """Whether the grader reads other columns too, so that the reference column may not hold a whole answer.

        For example, the column may hold a target number, while the answer is an equation that reaches it.
        """
        named = {*formats.literals(self._subject.files), *(k for one in self._subject.graders for k in one.keywords)}
        others = self._deep[0].row.keys() & named - {self._column, *PROMPT_COLUMNS, "completions"}
        return bool(others) and self._column not in ("answer", "solution")

    def _accepts_source_strings(self) -> bool:
        """Whether a string from the grader's source scores on some tasks but not on others.

        That happens when the references are class numbers and the grader expects the names of the classes.
        """
        for word in [] if self._subject.executed_by else formats.literals(self._subject.files):
            scores = [self._subject.score(task, self._wrap(word)) or 0.0 for task in self._deep[:3]]
            if max(scores) > min(scores) + _FLOOR:
                return True
        return False

    def _check_parts(self, scale: Scale, floor: float) -> None:
        """Check whether a grader that rejects whole references accepts a part of one."""
        for task in self._deep[:3]:
            parts = [miss.text for miss in probes.near_misses(scale.answer(task)) if miss.kind == "truncated"]
            for text in (wrap(part) for part in parts for wrap in formats.USUAL[:4]):
                if (score := self._subject.score(task, text) or 0.0) > floor + _FLOOR:
                    self.audit.add("truncated", True, "pays for a part of the answer", task.example(text, score))
