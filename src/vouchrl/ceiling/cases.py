"""Users' cases: completions that are known to be good or adversarial."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from vouchrl.core.errors import InputError, one_line
from vouchrl.core.tables import read_table

Side = Literal["good", "adversarial"]

SIDES: tuple[Side, Side] = ("good", "adversarial")

_OWN_COLUMNS = ("id", "expect", "side", "category", "completion")
_SPELLINGS: dict[str, Side] = {
    **dict.fromkeys(("accept", "accepted", "good", "true"), "good"),
    **dict.fromkeys(("reject", "rejected", "adversarial", "bad", "false"), "adversarial"),
}


@dataclass(frozen=True)
class Case:
    id: str
    side: Side
    category: str
    completion: str
    columns: dict[str, Any]
    """The data columns that the grader needs along with the completion."""


def side_of(expect: Any, where: str) -> Side:
    if (side := _SPELLINGS.get(str(expect).strip().lower())) is None:
        raise InputError(f"{where}: expect must be 'accept' or 'reject', not {one_line(repr(expect), 40)}")
    return side


def read_cases(path: Path, expected: Collection[str] = (), encoding: str | None = None) -> list[Case]:
    """Rows with a `completion`, an `expect` of `accept` or `reject`, and optionally an `id` and a `category`."""
    cases: dict[str, Case] = {}
    for number, row in enumerate(read_table(path, [*_OWN_COLUMNS, "row", *expected], encoding=encoding), 1):
        where, given = f"{path}, row {number}", row.get("side") if row.get("expect") is None else row["expect"]
        side = side_of(given, where)
        # A float or a boolean, such as 4.50 or true, would change its spelling when turned into text.
        if type(completion := row.get("completion")) not in (str, int):
            raise InputError(f"{where}: completion must be text; put it in quotes")
        name = f"case-{number}" if row.get("id") in (None, "") else str(row["id"])
        if name in cases:
            raise InputError(f"{where}: the id {one_line(name, 60)!r} is used twice")
        columns = {key: value for key, value in row.items() if key not in _OWN_COLUMNS or key in expected}
        cases[name] = Case(name, side, str(row.get("category") or "given"), str(completion), columns)
    return list(cases.values())
