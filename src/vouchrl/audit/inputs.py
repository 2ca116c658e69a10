"""Turning a user's arguments into the graders, tasks and cases of an audit."""

import inspect
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from vouchrl.audit.answers import is_program
from vouchrl.audit.instructions import asks_for_code
from vouchrl.audit.subject import Task
from vouchrl.ceiling import Case
from vouchrl.core.errors import InputError, nearest, one_line
from vouchrl.core.prompts import as_text, is_messages, prompt_cell
from vouchrl.core.tables import Needed, Row, cell, has_column
from vouchrl.envs.data import ANSWER_COLUMNS, VERL_REFERENCE, reference_column, require_columns
from vouchrl.evidence.files import file_digest
from vouchrl.grading.keywords import TRL_KEYWORDS
from vouchrl.grading.process import Grader, ProcessGrader, parse_spec
from vouchrl.report.page import load_templates

Named = str | Callable[..., Any]
"""A grader, given as `FILE.py:NAME`, as `MODULE:NAME`, or as a module-level function."""

SCRATCH_PREFIX = "vouchrl-scratch-"
PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")

_LIKELY_ANSWERS = ("answers", "expected", "gold", "labels", "references", "solutions", "targets", "truth")


def spec_of(grader: Named) -> str:
    if isinstance(grader, str):
        return grader
    module, name = inspect.getmodule(grader), getattr(grader, "__name__", "")
    if getattr(module, name, None) is not grader or not (file := getattr(module, "__file__", None)):
        raise InputError("a grader runs in a process of its own, so name it as FILE.py:NAME or MODULE:NAME")
    return f"{module.__name__ if module and module.__package__ else file}:{name}"


def scratch_folder(stack: ExitStack) -> str:
    """A folder for the graders' temporary files. It is the only place where the audit's programs write."""
    return stack.enter_context(tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, ignore_cleanup_errors=True))


def open_graders(specs: Sequence[str], stack: ExitStack, timeout: float, memory_mib: float) -> list[ProcessGrader]:
    sources = [parse_spec(spec, Path.cwd()) for spec in specs]
    limits: dict[str, Any] = {"timeout": timeout, "memory": int(memory_mib * 2**20), "retries": 0, "quiet": True}
    limits |= {"meanwhile": load_templates, "scratch": scratch_folder(stack)}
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
    if given is not None and not has_column(row, given):
        raise InputError(f"{source}: no column {given!r}{nearest(given, row)}")
    asked = [keyword for grader in graders for keyword in grader.keywords if keyword in row]
    likely = [name for name in asked if any(word in name.lower() for word in (*ANSWER_COLUMNS, *_LIKELY_ANSWERS))]
    known = [name for name in ANSWER_COLUMNS if name in row]
    nested = [VERL_REFERENCE] if has_column(row, VERL_REFERENCE) else []
    unread = [name for name in row if re.fullmatch(r"(canonical|reference|gold)\w*_(solution|code|answer)|code", name)]
    own = [name for name in known if name in asked]
    takes_code = asks_for_code(task_of(1, row, None).whole_prompt)
    programs = [name for name in unread if takes_code and "_" in name and is_program(as_text(row[name]))]
    ranked = [given, reference_column(graders, row), *own, *programs, *likely, *known, *nested, *unread]
    return next(filter(None, ranked), None)


def task_of(number: int, row: Row, column: str | None) -> Task:
    prompt = prompt_cell(next((row[name] for name in PROMPT_COLUMNS if row.get(name) is not None), ""))
    return Task(number, prompt if is_messages(prompt) else as_text(prompt), row, cell(row, column))


def row_number(value: Any, rows: int, where: str) -> int:
    """A cell that names a row of the data. A spreadsheet may write it as 3.0."""
    found = re.fullmatch(r"(\d{1,9})(\.0+)?", str(value).strip())
    if found is None or not 1 <= int(found[1]) <= rows:
        raise InputError(f"{where}: row must be from 1 to {rows}, and is {one_line(repr(value), 40)}")
    return int(found[1])


def case_task(case: Case, rows: list[Row], column: str | None, graders: Sequence[Grader], source: Path) -> Task:
    """Build the task for a case.

    The case may carry the grader's columns itself, name a `row` of the data, or have the same prompt as a row.
    """
    own = {name: value for name, value in case.columns.items() if value not in (None, "")}
    where, base, number = f"{source}, {case.id}", Row(), 0
    if "row" in own and rows:
        number = row_number(own.pop("row"), len(rows), where)
        base = rows[number - 1]
    elif "prompt" in own:
        same = (pair for pair in enumerate(rows, 1) if pair[1].get("prompt") == own["prompt"])
        number, base = next(same, (0, {}))
    row = {
        **{name: value for name, value in case.columns.items() if value is not None and name != "row"},
        **base,
        **own,
    }
    require_columns(graders, row, where, column)
    return task_of(number, row, column)


def provenance(graders: Sequence[ProcessGrader]) -> list[dict[str, Any]]:
    return [
        {"name": grader.name, "files": {name: file_digest(Path(path)) for name, path in grader.files.items()}}
        for grader in graders
    ]
