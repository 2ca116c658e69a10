"""The user's own tasks for a server: what a row of data gives to the reset, and to the prompt."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vouchrl.core.episode import Message, Prompt
from vouchrl.core.errors import InputError, nearest, one_line
from vouchrl.core.prompts import fill, is_messages, prompt_cell, template_fields, with_system
from vouchrl.core.seeds import HELD_OUT_SEEDS
from vouchrl.core.tables import Row

COLUMNS = ("prompt", "reset", "seed", "responses_create_params")
"""The columns that mean something to us. A server is sent the others as they are spelt."""


@dataclass
class Rows:
    training: Sequence[Row]
    held_out: Sequence[Row] = ()

    def at(self, task: int, held_out: bool) -> Row:
        return (self.held_out if held_out else self.training)[task]

    def for_seed(self, seed: int) -> Row:
        """The training row to play under any seed. For a row's own seed, it is that row."""
        return self.training[seed % HELD_OUT_SEEDS % len(self.training)]


def check_each(source: str, rows: Sequence[Row], check: Callable[[Row], object]) -> None:
    """Refuse the first row for which `check` raises, as the functions here do for a row that cannot be played."""
    for number, row in enumerate(rows, 1):
        try:
            check(row)
        except (ValueError, TypeError) as error:
            raise InputError(f"{source}, row {number}: {one_line(error)}") from error


def row_seed(task: int, held_out: bool) -> int:
    """A row is one task, so it has one seed. No held-out row shares it with a training row."""
    return task if held_out else HELD_OUT_SEEDS + task


def row_arguments(row: Row) -> dict[str, Any]:
    """The reset arguments in the column `reset`, or else, as in TRL, every column but the prompt.

    Raises `ValueError` if they cannot be sent.
    """
    given = row["reset"] if "reset" in row else {name: row[name] for name in row if name != "prompt"}
    given = {} if given in (None, "") else given
    given = json.loads(given) if isinstance(given, str) else given
    if not isinstance(given, dict):
        raise ValueError("the column reset has to hold an object")
    arguments = {name: value for name, value in given.items() if value is not None}
    own = arguments.pop("seed", row.get("seed"))
    if seed := "" if own is None else str(own).strip().removesuffix(".0"):
        if not seed.isdecimal():  # a CSV file has only text
            raise ValueError(f"its seed, {one_line(seed, 40)!r}, is not a whole number from 0 up")
        arguments["seed"] = int(seed)
    json.dumps(arguments, allow_nan=False)
    return arguments


def needs_observation(template: Prompt | None, row: Row) -> bool:
    """Whether the first observation is all that would tell the policy its task."""
    if template:
        return template_fields(template) == ["observation"]
    return not str(row.get("prompt") or "").strip()


def opening_prompt(template: Prompt | None, row: Row, observation: str) -> list[Message]:
    """The `template` filled in, or else the row's prompt followed by the first observation.

    Raises `ValueError` if the row lacks a part of it.
    """
    if absent := [name for name in template_fields(template or "") if name != "observation" and row.get(name) is None]:
        raise ValueError(f"{absent[0]!r} is missing{'' if absent[0] in row else nearest(absent[0], row)}")
    if template or row.get("prompt") is None:
        return with_system(fill(template or "{observation}", {**row, "observation": observation}), None)
    if not (isinstance(own := prompt_cell(row["prompt"]), str) or is_messages(own)):
        raise ValueError("a prompt is text, or messages with a role and text content")
    *earlier, last = with_system(own, None)
    if not observation:
        return [*earlier, last]
    if last["role"] != "user":
        return [*earlier, last, {"role": "user", "content": observation}]
    return [*earlier, last | {"content": f"{last['content']}\n\n{observation}".lstrip("\n")}]


def checked_prompt(row: Row, template: Prompt | None = None) -> list[Message]:
    """A row's prompt without the first observation. Raises `ValueError` if the row cannot be played."""
    row_arguments(row)
    return opening_prompt(template, row, "")
