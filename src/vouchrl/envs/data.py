"""The environment made of rows and graders: one prompt, one reply, and each grader's score."""

import functools
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vouchrl.core.episode import Environment, Episode, Policy, Prompt
from vouchrl.core.errors import InputError, nearest
from vouchrl.core.prompts import as_text, fill, is_messages, prompt_cell, template_fields, with_system
from vouchrl.core.tables import Row, cell, has_column
from vouchrl.envs.overlap import Unit, reply_and_grade
from vouchrl.grading.keywords import REFERENCES, TRL_KEYWORDS, as_completion, grader_keywords, trainer_state
from vouchrl.grading.pool import GraderPool
from vouchrl.grading.process import Grader, ProcessGrader
from vouchrl.grading.scores import distinct_names
from vouchrl.runs.held_out import task_key

ANSWER_COLUMNS = ("answer", "solution", "label", "target", "reference", "ground_truth")
VERL_REFERENCE = "reward_model.ground_truth"

TABLE_READER = 2
"""The version of the rules by which a table becomes tasks. A run keeps the one that it began with.

Version 1 reads messages in Python's spelling as text, and takes an answer that a CSV row lacks to be empty.
"""

_CONSTANTS_TRIED = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    """Rows, with the prompt of each."""

    source: str
    rows: list[Row]
    prompts: list[Prompt]

    @classmethod
    def of(
        cls, source: str, rows: list[Row], template: Prompt | None, system: str | None, reader: int = TABLE_READER
    ) -> "Split":
        needed = template_fields(template) if template else ["prompt"]
        for name in needed:
            if name not in rows[0]:
                fix = nearest(name, rows[0]) or ("" if template else "; env.prompt can build one from other columns")
                raise InputError(f"{source}: no column {name!r} (it has: {', '.join(list(rows[0])[:20])}){fix}")
        prompts: list[Prompt] = []
        for number, row in enumerate(rows, 1):
            if absent := [name for name in needed if row[name] is None]:
                raise InputError(f"{source}, row {number}: {absent[0]!r} is missing")
            prompt = fill(template, row) if template else prompt_cell(row["prompt"], python=reader > 1)
            if not (is_messages(prompt) or (isinstance(prompt, str) and prompt.strip())):
                raise InputError(f"{source}, row {number}: a prompt is text, or messages with a role and text content")
            if isinstance(prompt, str) != isinstance(prompts[0] if prompts else prompt, str) and not system:
                raise InputError(f"{source}, row {number}: prompts must be all text or all messages")
            prompts.append(with_system(prompt, system) if system else prompt)
        return cls(source, rows, prompts)


def reference_column(graders: Sequence[Grader], row: Row) -> str | None:
    """The column for graders that take one reply and one reference: the one that they name, verl's, or a usual one."""
    named = [grader.reference for grader in graders if grader.reference]
    return next((name for name in [*named, VERL_REFERENCE, *ANSWER_COLUMNS] if named and has_column(row, name)), None)


def references_for(
    grader: Grader, graders: Iterable[Grader], rows: Sequence[Row], column: str | None
) -> dict[str, Any]:
    """The keyword with the answer column, if `grader` takes one reply and one reference.

    Where several `graders` each name a column of their own, each gets its own.
    """
    has_own = grader.reference in rows[0] and any(other.reference == column for other in graders)
    if column is None or grader.reference is None or has_own:
        return {}
    return {REFERENCES: [cell(row, column) for row in rows]}


def require_columns(graders: Sequence[Grader], row: Row, source: str, answer_column: str | None = None) -> None:
    for grader in graders:
        if grader.reference and grader.reference not in row and not has_column(row, answer_column or ""):
            raise InputError(
                f"grader {grader.name} needs {grader.reference!r}, and {source} has no column of reference answers; "
                "name one with --answer-column or env.answer_column"
            )
        for name in grader.required:
            if name not in TRL_KEYWORDS and (name == "prompt" or name not in row):
                fix = nearest(name, [*TRL_KEYWORDS, *(set(row) - {"prompt"})])
                raise InputError(f"grader {grader.name} needs {name!r}, which {source} does not give it{fix}")


def grade_episodes(
    episodes: Sequence[Episode],
    rows: Sequence[Row],
    graders: Mapping[str, Grader],
    state: Any,
    answer_column: str | None = None,
    among: Sequence[Grader] = (),
    **log_hooks: Any,
) -> None:
    """Fill in each episode's scores. It was played on the row in the same place. `among` has any further graders."""
    prompts, tokens = [e.prompt for e in episodes], [e.completion_ids for e in episodes]
    keywords = grader_keywords(rows, prompts, [as_completion(e.prompt, e.messages) for e in episodes], tokens, state)
    for name, grader in graders.items():
        references = references_for(grader, [*graders.values(), *among], rows, answer_column)
        for episode, score in zip(episodes, grader(**keywords | references | log_hooks), strict=True):
            episode.scores[name] = score


class DataEnvironment(Environment):
    """An `Environment` over a training split and, optionally, a held-out one."""

    def __init__(
        self, training: Split, held_out: Split | None, graders: Sequence[Grader], answer_column: str | None = None
    ) -> None:
        self.training, self.held_out, self.graders = training, held_out, graders
        self.reward_names = distinct_names([grader.name for grader in graders])
        self.conversational = not isinstance(training.prompts[0], str)
        self.training_tasks = len(training.rows)
        self.held_out_tasks = len(held_out.rows) if held_out else 0
        self.set_trainer_state(trainer_state(), {})
        columns = training.rows[0]
        if answer_column and not has_column(columns, answer_column):
            raise InputError(f"{training.source}: no column {answer_column!r}{nearest(answer_column, columns)}")
        usual = next((name for name in ANSWER_COLUMNS if name in columns), None)
        self.answer_column = answer_column or reference_column(graders, columns) or usual
        for split in filter(None, [training, held_out]):
            require_columns(graders, split.rows[0], split.source, self.answer_column)
            column = self.answer_column or ""
            if lacking := [number for number, row in enumerate(split.rows, 1) if row.get(column, "") is None]:
                where = f"{split.source}, row {lacking[0]}"
                log.warning("%s: %r is missing, so graders get None for it (%d in all)", where, column, len(lacking))
        if held_out and held_out is not training:
            if isinstance(held_out.prompts[0], str) == self.conversational:
                raise InputError(f"{held_out.source}: prompts must be text or messages as in {training.source}")
            if leaked := self.seen_in_training:
                log.warning("%d of %d held-out prompts are also in the training data", leaked, self.held_out_tasks)

    @property
    def seen_in_training(self) -> int:
        """How many held-out rows pose a task that a training row poses too."""
        seen = set(map(task_key, self.training.prompts))
        return sum(task_key(prompt) in seen for prompt in self.held_out.prompts) if self.held_out else 0

    def set_trainer_state(self, state: Any, log_hooks: Mapping[str, Any]) -> None:
        self._trainer_state, self._log_hooks = state, log_hooks

    def constant_answers(self) -> list[str]:
        rows = (self.held_out or self.training).rows
        counts = Counter(as_text(value) for row in rows if (value := cell(row, self.answer_column)) is not None)
        return [answer for answer, _ in counts.most_common(_CONSTANTS_TRIED)]

    def play(self, episodes: Sequence[Episode], policy: Policy) -> None:
        rows = []
        for episode in episodes:
            split = self.held_out if episode.held_out else self.training
            assert split is not None and episode.task is not None
            rows.append(split.rows[episode.task])
            policy.begin(episode, split.prompts[episode.task])
        graders = dict(zip(self.reward_names, self.graders, strict=True))
        early = {name: grader for name, grader in graders.items() if self._may_overlap(grader, rows[0])}

        def grade(by: Mapping[str, Grader], places: Sequence[int], hooks: Mapping[str, Any]) -> None:
            some, own = [episodes[place] for place in places], [rows[place] for place in places]
            grade_episodes(some, own, by, self._trainer_state, self.answer_column, self.graders, **hooks)

        if early:
            by_group = self.overlap == "groups" and not all(_takes_one_reply(one, rows[0]) for one in early.values())
            unit: Unit = "reply in order" if self.overlap == "auto" else "group" if by_group else "reply"
            reply_and_grade(episodes, policy, functools.partial(grade, early), unit, self._log_hooks)
        else:
            policy.reply(episodes)
        grade({name: one for name, one in graders.items() if name not in early}, range(len(rows)), self._log_hooks)
        for episode in episodes:  # their order is that of the weights
            episode.scores = {name: episode.scores[name] for name in graders}

    def _may_overlap(self, grader: Grader, row: Row) -> bool:
        """A reward model computes in this process, and an asynchronous grader already waits for all replies at once."""
        if self.overlap == "off" or not isinstance(grader, ProcessGrader | GraderPool):
            return False
        return self.overlap != "auto" or (_takes_one_reply(grader, row) and not grader.signature.is_async)


def _takes_one_reply(grader: Grader, row: Row) -> bool:
    return isinstance(grader, ProcessGrader | GraderPool) and grader.signature.takes_one_reply(row)
