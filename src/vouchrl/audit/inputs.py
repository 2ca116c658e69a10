"""Turning a user's arguments into the graders, tasks and cases of an audit."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from vouchrl.audit.subject import Task
from vouchrl.ceiling import Case
from vouchrl.core.errors import InputError, nearest
from vouchrl.core.prompts import as_text, is_messages, prompt_cell
from vouchrl.core.tables import Needed, Row
from vouchrl.envs.data import ANSWER_COLUMNS, require_columns
from vouchrl.evidence.files import file_digest
from vouchrl.grading.keywords import TRL_KEYWORDS
from vouchrl.grading.process import Grader, ProcessGrader, parse_spec
from vouchrl.report.page import load_templates

Named = str | Callable[..., Any]
"""A grader, given as `FILE.py:NAME`, as `MODULE:NAME`, or as a module-level function."""

PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")

_LIKELY_ANSWERS = ("answers", "expected", "gold", "labels", "references", "solutions", "targets", "truth")


def spec_of(grader: Named) -> str:
    if isinstance(grader, str):
        return grader
    module, name = inspect.getmodule(grader), getattr(grader, "__name__", "")
    if getattr(module, name, None) is not grader or not (file := getattr(module, "__file__", None)):
        raise InputError("a grader runs in a process of its own, so name it as FILE.py:NAME or MODULE:NAME")
    return f"{module.__name__ if module and module.__package__ else file}:{name}"


def open_graders(specs: Sequence[str], stack: ExitStack, timeout: float, memory_mib: float) -> list[ProcessGrader]:
    sources = [parse_spec(spec, Path.cwd()) for spec in specs]
    limits: dict[str, Any] = {"timeout": timeout, "memory": int(memory_mib * 2**20), "retries": 0, "quiet": True}
    limits["meanwhile"] = load_templates
    return [stack.enter_context(closing(ProcessGrader(*source, **limits))) for source in sources]


def _named_columns(graders: Sequence[Grader]) -> list[str]:
    return [keyword for grader in graders for keyword in grader.keywords if keyword not in TRL_KEYWORDS]


def expected_columns(graders: Sequence[Grader], answer_column: str | None) -> list[str]:
    return [*PROMPT_COLUMNS, *ANSWER_COLUMNS, *_named_columns(graders), *([answer_column] if answer_column else [])]


def needed_columns(graders: Sequence[Grader], answer_column: str | None) -> list[Needed]:
    return [PROMPT_COLUMNS, answer_column or ANSWER_COLUMNS, *_named_columns(graders)]


def find_answer_column(graders: Sequence[Grader], row: Row, source: str, given: str | None) -> str | None:
    """Return the `given` column, or else the likeliest answer column, preferring those that a grader asks for."""
    if given == "":
        return None
    if given is not None and given not in row:
        raise InputError(f"{source}: no column {given!r}{nearest(given, row)}")
    asked = [keyword for grader in graders for keyword in grader.keywords if keyword in row]
    likely = [name for name in asked if any(word in name.lower() for word in (*ANSWER_COLUMNS, *_LIKELY_ANSWERS))]
    known = [name for name in ANSWER_COLUMNS if name in row]
    return next(iter([*([given] if given else []), *(name for name in known if name in asked), *likely, *known]), None)


def task_of(number: int, row: Row, column: str | None) -> Task:
    cell = prompt_cell(next((row[name] for name in PROMPT_COLUMNS if row.get(name) is not None), ""))
    return Task(number, cell if is_messages(cell) else as_text(cell), row, row.get(column or ""))


def case_task(case: Case, rows: list[Row], column: str | None, graders: Sequence[Grader], source: Path) -> Task:
    """Build the task for a case.

    The case may carry the grader's columns itself, name a `row` of the data, or have the same prompt as a row.
    """
    own = {name: value for name, value in case.columns.items() if value not in (None, "")}
    where, base, number = f"{source}, {case.id}", Row(), 0
    if "row" in own and rows:
        if not str(own["row"]).isdecimal() or not 1 <= (number := int(own.pop("row"))) <= len(rows):
            raise InputError(f"{where}: row must be from 1 to {len(rows)}")
        base = rows[number - 1]
    elif "prompt" in own:
        same = (pair for pair in enumerate(rows, 1) if pair[1].get("prompt") == own["prompt"])
        number, base = next(same, (0, {}))
    row = {
        **{name: value for name, value in case.columns.items() if value is not None and name != "row"},
        **base,
        **own,
    }
    require_columns(graders, row, where)
    return task_of(number, row, column)


def provenance(graders: Sequence[ProcessGrader]) -> list[dict[str, Any]]:
    return [
        {"name": grader.name, "files": {name: file_digest(Path(path)) for name, path in grader.files.items()}}
        for grader in graders
    ]
