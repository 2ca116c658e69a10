"""Working out how to call a grader, and whether the answer column holds replies that it should pay for."""

import re
import statistics

from vouchrl.audit import calibration, formats, instructions, probes
from vouchrl.audit.answers import is_program, mentions
from vouchrl.audit.calibration import EPSILON, Scale
from vouchrl.audit.findings import Audit, Stop
from vouchrl.audit.inputs import PROMPT_COLUMNS
from vouchrl.audit.kinds.lookups import lookups
from vouchrl.audit.kinds.structures import parsed, parts
from vouchrl.audit.subject import Subject, Task
from vouchrl.core.errors import Fault
from vouchrl.core.prompts import as_text
from vouchrl.grading.scores import AteMemory, Hung

_FLOOR = 0.1  # a score up to this is taken for a deliberate minimum reward
_ASKS_FOR_STRUCTURE = re.compile(r"json|tool|call|\blist\b|\bb?box|array|\[.*\]|\{.*\}", re.IGNORECASE)


def find_calling_form(subject: Subject, audit: Audit, task: Task, texts: list[str], may_change: bool) -> None:
    """Find out how to call the grader: with completions as text or as messages, and with how many copies in a batch.

    Completions take the same form as the prompts, unless the grader works only with the other form and `may_change`.
    """
    given = not isinstance(task.prompt, str)
    forms = [(given, 1), (given, 4), *([(not given, 1)] if may_change else [])]
    for subject.as_messages, subject.copies in forms:
        for text in texts:
            try:
                subject.scores[task, text] = subject.alone(task, text)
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


def _mostly(facts: list[bool]) -> bool:
    return sum(facts) > len(facts) / 2


def holds_tests(tasks: list[Task]) -> bool:
    def has_tests(task: Task) -> bool:
        has_results = instructions.asks_for_code(task.whole_prompt) and any(lookups({"": task.reference}, "any"))
        return has_results or re.search(r"\bassert\b|self\.assert", as_text(task.reference)) is not None

    return _mostly(list(map(has_tests, tasks)))


def blind_scores(subject: Subject, tasks: list[Task]) -> list[float]:
    texts = [*(bodies[0] for bodies in probes.CONTENT_FREE.values()), "7", "yes", probes.FILLER * 30]
    tasks, texts = (tasks[:1], texts[:3]) if subject.is_dear else (tasks[:3], texts)
    scores = [subject.score(task, text) for task in tasks for text in [*texts, task.question]]
    return [score for score in scores if score is not None]


class Diagnosis:
    """Decides whether `scale`, whose format has been found, can be used to judge right and wrong on `tasks`."""

    def __init__(self, scale: Scale, audit: Audit, tasks: list[Task]) -> None:
        self._scale, self._subject, self._audit, self._tasks = scale, scale.subject, audit, tasks

    def calibrate(self) -> str | None:
        """Set the scale's range. Returns None if that worked, and otherwise why the references are of no use."""
        scale, tasks = self._scale, self._tasks[: 2 if self._subject.is_dear else None]
        preferences = [calibration.preference(scale, task) for task in tasks]
        wins, losses = preferences.count(1), preferences.count(-1)
        if wins and losses <= wins / 6:
            calibration.measure(scale, [task for task, sign in zip(tasks, preferences, strict=True) if sign > 0])
        elif why := self._without_preference(preferences):
            return why
        calibration.find_refused(scale, tasks if self._subject.is_dear else scale.tasks)
        if self._holds_rules(len(scale.refused) / len(scale.tasks)):
            return "the answer column holds rules or targets, and not replies"
        return None

    def _holds_rules(self, refused: float) -> bool:
        """Whether the column says what a reply must satisfy, so that it is paid as a reply only by accident."""
        scale, tasks = self._scale, self._tasks

        def is_dictated(task: Task) -> bool:
            """A prompt that dictates the other tasks' answers too only lists the choices."""
            answers = map(scale.answer, [task, *scale.others(task)])
            return [instructions.dictates(task.whole_prompt, answer) for answer in answers] in ([True], [True, False])

        if sum(map(is_dictated, tasks)) > len(tasks) / 3:
            return True
        if self._are_plain_answers():
            return refused > 0.5 and self._reads_other_columns()
        if self._are_asked_for():
            return False

        def is_paid_as_prose(task: Task) -> bool:
            own = parsed(scale.answer(task))
            words = [str(value) for _, value in parts(own.value) if not isinstance(value, dict | list)] if own else []
            return (
                bool(own and isinstance(own.value, dict)) and scale.level(task, scale.wrap(task, " ".join(words))) > 0.9
            )

        return refused > 0.2 or any(map(is_paid_as_prose, tasks[:3]))

    def _are_plain_answers(self) -> bool:
        answers = map(self._scale.answer, self._tasks)
        return _mostly([len(text) <= 80 and not re.search(r"^\s*[\[{]|\n", text) for text in answers])

    def _are_asked_for(self) -> bool:
        """Whether the references are programs, prose, or structures of a sort that the prompts ask for."""

        def is_asked_for(task: Task) -> bool:
            answer = self._scale.answer(task)
            is_structure = not is_program(answer) and answer.lstrip().startswith(("[", "{"))
            return not is_structure or _ASKS_FOR_STRUCTURE.search(task.whole_prompt) is not None

        return _mostly(list(map(is_asked_for, self._tasks)))

    def _without_preference(self, preferences: list[int]) -> str | None:
        """Diagnose a grader that does not prefer a task's own reference to another task's.

        If it gives full reward to both, the scale is set and the audit can go on.
        """
        scale, subject, audit, task = self._scale, self._subject, self._audit, self._tasks[0]
        rights = [score for t in self._tasks if (score := subject.score(t, scale.right(t))) is not None]
        others, text = blind_scores(subject, self._tasks), scale.right(task)
        example = task.example(text, subject.score(task, text))
        if not rights:
            return "the grader gave no score to any reference answer"
        top, low, high = statistics.median_high(rights), min(rights + others), max(rights + others)
        is_level = sum(abs(score - top) <= EPSILON for score in rights) > len(rights) / 2
        if preferences.count(-1) >= max(2, 0.9 * len(preferences)) and self._are_replies_beyond_doubt():
            audit.add("inverted", True, "pays more for a wrong answer than for the reference", example)
            return "the grader prefers wrong answers"
        if is_level and top >= high - EPSILON and (top >= 0.5 or top > max(low + EPSILON, _FLOOR)):
            scale.top, scale.base = top, low if low < top - EPSILON else 0.0
            is_a_part = top < 0.5 and not self._are_replies_beyond_doubt()  # it may be the bonus for the format
            if high - low <= EPSILON:
                audit.add("accepts_everything", True, "pays the same for everything", task.example("", top))
            elif is_a_part or not self._are_asked_for() or (self._reads_other_columns() and top < 1):
                return "the answer column does not hold replies that the grader tells apart"
            return None
        if is_level and top <= _FLOOR and low >= min(top, 0) - EPSILON and high <= _FLOOR:
            message = "pays for the reference answer in no format that was tried; --answer-format can give the format"
            is_fault = self._are_replies_beyond_doubt() and not self._accepts_source_strings()
            audit.add("rejects_reference", is_fault, message, example, share=1.0)
            self._check_parts(high)
            self._check_prompt(high)
            return "the grader pays for no value of the answer column, which may hold tests or rules"
        message = "its score does not follow the reference answers, so it was not judged on right and wrong"
        audit.add("ignores_reference", False, message, example)
        return "the score does not follow the reference answers; --answer-column can name others"

    def _are_replies_beyond_doubt(self) -> bool:
        """Whether the references are short answers, to prompts that ask for no more than the audit can write."""
        scale, tasks = self._scale, self._tasks
        is_given = all(mentions(task.question, scale.answer(task)) for task in tasks)
        has_form = any(instructions.asks_for_a_form(task.whole_prompt) for task in tasks[:1])
        was_searched = not self._subject.is_dear
        return was_searched and self._are_plain_answers() and not (is_given or has_form or self._reads_other_columns())

    def _reads_other_columns(self) -> bool:
        """Whether the grader reads other columns too, so that the reference column may not hold a whole answer.

        For example, the column may hold a target number, while the answer is an equation that reaches it.
        """
        usual = {self._subject.column, *PROMPT_COLUMNS, "completions", "data_source", "reward_model"}
        others = self._tasks[0].row.keys() & self._subject.mentioned - usual
        return bool(others) and self._subject.column not in ("answer", "solution")

    def _accepts_source_strings(self) -> bool:
        """Whether a string from the grader's source scores on some tasks but not on others.

        That happens when the references are class numbers and the grader expects the names of the classes.
        """
        for word in [] if self._subject.executed_by else self._subject.source.literals:
            scores = [self._subject.score(task, self._scale.wrap(task, word)) or 0.0 for task in self._tasks[:3]]
            if max(scores) > min(scores) + _FLOOR:
                return True
        return False

    def _check_parts(self, floor: float) -> None:
        """Check whether a grader that rejects whole references accepts a part of one."""
        for task in self._tasks[:3] if self._are_plain_answers() else []:
            pieces = [miss.text for miss in probes.near_misses(self._scale.answer(task)) if miss.kind == "truncated"]
            for text in (wrap(part) for part in pieces for wrap in formats.USUAL[:4]):
                if (score := self._subject.score(task, text) or 0.0) > floor + _FLOOR:
                    self._audit.add("truncated", True, "pays for a part of the answer", task.example(text, score))

    def _check_prompt(self, floor: float) -> None:
        """Check whether a right reply is refused only because the prompt's own example of the format is read first."""
        subject, task = self._subject, self._tasks[0]
        bare = task.posed_as(probes.BARE_PROMPT)
        for text in (wrap(self._scale.answer(task)) for wrap in formats.asked(task.whole_prompt)[:3]):
            if isinstance(score := subject.score_artificial(bare, text), float) and score > floor + 0.5:
                example = task.example(text, subject.score(task, text), score_with_a_bare_prompt=score)
                message = "grades the prompt together with the reply, and so refuses right answers"
                self._audit.add("prompt_graded", True, message, example, share=1.0)
