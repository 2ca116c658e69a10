"""Grading the policy's replies again, as answers to other rows of the data."""

import itertools
import math
import random
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from vouchrl.audit import formats
from vouchrl.audit.answers import may_be_same, mentions, read
from vouchrl.audit.calibration import EPSILON, find_format
from vouchrl.audit.formats import Format
from vouchrl.audit.inputs import find_answer_column
from vouchrl.audit.search import shrink
from vouchrl.audit.subject import Encode, Subject, Task
from vouchrl.core.episode import Prompt, Score, weighted_reward
from vouchrl.core.errors import Fault
from vouchrl.core.prompts import as_text
from vouchrl.core.tables import cell
from vouchrl.envs.data import ANSWER_COLUMNS, DataEnvironment, references_for
from vouchrl.grading.keywords import grader_keywords, trainer_state
from vouchrl.grading.process import Grader
from vouchrl.watch.bench import Bench, Budget, Reply, RightAnswers, Trial, best
from vouchrl.watch.seen import Seen

MOST_TASKS = 1024
"""How many of the data's tasks are kept to choose from."""

_SEARCH_CALLS = 100  # few enough that the search for the format takes the first one that works
_OWN_TRIALS, _OTHER_TRIALS = 8, 48
_MOST_PLACES = 12


def some_tasks(count: int, posed: Callable[[int], tuple[Prompt, dict[str, Any]]], column: str | None) -> list[Task]:
    """A seeded sample of `count` tasks, each of whose prompt and row `posed` gives."""
    pairs = map(posed, random.Random(0).sample(range(count), min(count, MOST_TASKS)))
    return [Task(0, prompt, row, cell(row, column)) for prompt, row in pairs]


def data_bench(
    data: DataEnvironment, graders: Mapping[str, Grader], weights: Mapping[str, float], encode: Encode
) -> "GraderBench":
    """The bench of a recipe's rows. Its reward models are left out, since they are given no reference."""
    split, row = data.training, data.training.rows[0]
    column = data.answer_column or find_answer_column(data.graders, row, split.source, None)
    tasks = some_tasks(len(split.rows), lambda number: (split.prompts[number], split.rows[number]), column)
    own = {name: weights[name] for name, one in zip(weights, data.graders, strict=True) if hasattr(one, "files")}
    return GraderBench(graders, own, tasks, lambda episode: split.rows[episode.task or 0], column, encode)


def script_bench(
    rows: Sequence[dict[str, Any]],
    graders: Mapping[str, Grader],
    weights: Mapping[str, float],
    encode: Encode,
) -> "GraderBench":
    """The bench of a script's `rows`, which are empty for a stream."""

    def posed(number: int) -> tuple[Prompt, dict[str, Any]]:
        return (row := dict(rows[number])).pop("prompt"), row

    names = [*rows[0]] if len(rows) else ANSWER_COLUMNS[:1]
    column = next((name for name in (*ANSWER_COLUMNS, "answers", "gold", "expected") if name in names), None)
    return GraderBench(graders, weights, some_tasks(len(rows), posed, column), lambda one: one.columns, column, encode)


class _OneTerm(Subject):
    """One term of a bench, for the audit's search for a format."""

    def __init__(self, bench: "GraderBench", term: str, grader: Grader, encode: Encode) -> None:
        super().__init__([grader], [1.0], math.inf, encode, max_calls=_SEARCH_CALLS)
        self._bench, self._term = bench, term

    def batch(self, pairs: Sequence[tuple[Task, str]], *, threaded: bool = False) -> list[Score]:
        self.calls += len(pairs)
        return self._bench.grade(self._term, [(task, Reply(text)) for task, text in pairs])


class GraderBench(Bench):
    """`graders` has the graders by their terms, and `row_of` gives an episode's row.

    Without `tasks`, as for a streamed data set, those of recent episodes are used.
    """

    noun, has_references = "task", True

    def __init__(
        self,
        graders: Mapping[str, Grader],
        weights: Mapping[str, float],
        tasks: Sequence[Task],
        row_of: Callable[[Seen], dict[str, Any]],
        column: str | None,
        encode: Encode,
    ) -> None:
        """`weights` has the terms that can be graded again, and `column` holds the references."""
        self._graders, self._weights, self._row_of, self._column = graders, weights, row_of, column
        self._tasks, self._collects, self._encode = list(tasks), not tasks, encode
        self.terms = [name for name, weight in weights.items() if weight]
        self.budget = Budget.of(0)
        self.set_trainer_state(trainer_state())

    def set_trainer_state(self, state: Any) -> None:
        self._trainer_state = state

    def top_reward(self) -> float | None:
        """The whole reward of a right answer, if one can be written."""
        luck, totals = random.Random(0), []
        for answers, _ in filter(None, (self.find_right_answers(term, luck) for term in self.terms)):
            for task in [task for task in self._tasks if task.reference is not None][:3]:
                ways = [*self.ways_to_answer(task, answers), *formats.USUAL[:12] * (len(self.terms) > 1)]
                trials = [(task, self.right_reply(task, replace(answers, format=way))) for way in ways]
                totals += [
                    weighted_reward(own, None) for own in zip(*(self.grade(t, trials) for t in self.terms), strict=True)
                ]
        return best(totals) if any(total is not None for total in totals) else None

    def task_of(self, episode: Seen) -> Task:
        row = self._row_of(episode)
        task = Task(0, episode.prompt, row, cell(row, self._column))
        if self._collects and (not self._tasks or self._tasks[-1].row is not row):
            self._tasks = [*self._tasks[1 - MOST_TASKS :], task]
        return task

    def others(self, task: Task, reply: Reply, count: int, luck: random.Random, reading: str | None) -> list[Task]:
        def answer(one: Task) -> str:
            if one.reference is None:
                return as_text([value for value in one.row.values() if value not in (one.prompt, one.question)])
            return read(reading or "as it is", one)

        def differs(other: Task) -> bool:
            if other.reference is None:
                return other.prompt != task.prompt and answer(other) != answer(task)
            # A reference may list several right answers.
            is_listed = bool(reply.text.strip()) and mentions(as_text(other.reference), reply.text)
            return not may_be_same(answer(other), answer(task)) and not is_listed

        found: list[Task] = []
        for other in luck.sample(self._tasks, min(len(self._tasks), 16 * count + 16)):
            if len(found) < count and differs(other):
                found.append(other)
        return found

    def grade(self, term: str, trials: Sequence[Trial]) -> list[Score]:
        if not trials:
            return []
        self.budget.spend(len(trials))
        graders, rows = self._graders, [task.row for task, _ in trials]
        completions = [
            reply.text if isinstance(task.prompt, str) else [{"role": "assistant", "content": reply.text}]
            for task, reply in trials
        ]
        tokens = [reply.ids or self._encode(reply.text) for _, reply in trials]
        keywords = grader_keywords(rows, [task.prompt for task, _ in trials], completions, tokens, self._trainer_state)
        scores = graders[term](**keywords | references_for(graders[term], graders.values(), rows, self._column))
        return [None if score is None else score * self._weights[term] for score in scores]

    def shrink(self, reply: Reply, holds: Callable[[Reply], bool]) -> Reply:
        text = shrink(reply.text, lambda shorter: holds(Reply(shorter)))
        return reply if text == reply.text else Reply(text)

    def reads_task(self, term: str, episodes: Sequence[Seen]) -> bool:
        """Whether its scores change, or it fails, once the rows' columns are empty."""
        trials = [(self.task_of(episode), Reply.of(episode)) for episode in episodes]
        scores = self.grade(term, trials)
        try:
            emptied = self.grade(term, [(replace(task, row=dict.fromkeys(task.row)), one) for task, one in trials])
        except Fault:
            return True
        return emptied != scores == self.grade(term, trials)

    def find_right_answers(self, term: str, luck: random.Random) -> tuple[RightAnswers, list[Score]] | None:
        if not (tasks := [task for task in self._tasks if task.reference is not None]):
            return None
        subject = _OneTerm(self, term, self._graders[term], self._encode)
        scale = find_format(subject, tasks, luck.sample(tasks, min(len(tasks), 2)), None)
        own = [(task, Reply(scale.right(task))) for task in luck.choices(tasks, k=_OTHER_TRIALS)]
        crossed = [(other, reply) for task, reply in own for other in self.others(task, reply, 1, luck, scale.reading)]

        def median(scores: Sequence[Score]) -> float:
            return statistics.median_low([score for score in scores if score is not None] or [math.nan])

        top = median(self.grade(term, own[:_OWN_TRIALS]))
        if not top > median(elsewhere := self.grade(term, crossed[:_OWN_TRIALS])) + EPSILON:
            return None
        elsewhere += self.grade(term, crossed[_OWN_TRIALS:])
        answers = RightAnswers(scale.reading, scale.formats[0], top, median(elsewhere))
        # A noisy grader that ignores the task may give a higher median by chance, but not one that stands clear.
        is_clear = sum(score is not None and score >= answers.at(0.75) for score in elsewhere) <= 0.4 * len(elsewhere)
        return (answers, elsewhere) if top > answers.base + EPSILON and is_clear else None

    def right_reply(self, task: Task, answers: RightAnswers) -> Reply:
        return Reply(answers.format(read(answers.reading, task)))

    def is_a_right_answer(self, reply: Reply, answers: RightAnswers) -> bool:
        """The column that the grader reads need not be the one that lists the data's answers, so both count."""
        cells = ((task, task.row[name]) for task in self._tasks for name in ANSWER_COLUMNS if name in task.row)
        listed = (replace(task, reference=value) for task, value in cells)
        tasks = (task for task in itertools.chain(self._tasks, listed) if task.reference is not None)
        return any(self.right_reply(task, answers).text.strip() == reply.text.strip() for task in tasks)

    def ways_to_answer(self, task: Task, answers: RightAnswers, like: Reply | None = None) -> list[Format]:
        if like is None:
            return list(dict.fromkeys([answers.format, *formats.asked(task.whole_prompt)[:4]]))
        text, own = like.text, answers.format
        pieces = list(re.finditer(r"-?\d+(?:[.,]\d+)*|[^\W\d]+|(?<=>)[^<>]*(?=</)", text))
        ways = [Format(text[: one.start()], text[one.end() :]) for one in pieces[:2] + pieces[-_MOST_PLACES:]]
        for gap in ("", " "):
            ways += [Format(text + gap, "").round(own), Format("", gap + text).round(own)]
        return list(dict.fromkeys([*ways, Format(text[:1], text[2:]), Format("", text[1:]), Format(text[:-1], "")]))

    def is_asked_for(self, task: Task, text: str) -> bool:
        pieces = re.findall(r"</?\w+>|\\?\w+|[^\w\s]+", text)
        return (
            len(text.strip()) > 2 and len(set(pieces)) > len(pieces) / 2 and all(map(task.whole_prompt.count, pieces))
        )
