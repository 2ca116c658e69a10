"""The one reader of users' tables: JSON Lines, a JSON array, CSV and Parquet."""

import csv
import io
import json
import logging
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from vouchrl.core.errors import InputError, one_line
from vouchrl.core.extras import require_extra
from vouchrl.core.text import MOST_DEPTH, check_size, is_too_deep, read_text

Row = dict[str, Any]
Needed = str | tuple[str, ...]
"""A required column, or a tuple of alternatives, of which the first that the table has is required."""

SIZE_LIMIT = 2 * 2**30
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")

_SEPARATORS = ",;\t|"
_FENCE = "```"
_TITLE_ROWS = 20  # how far down a CSV file its header may be
_TOO_DEEP = f"nested too deeply; the limit is {MOST_DEPTH} levels"
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"((?:[^"]|"")*+)"(?![^\t\n])')
_NEEDED_QUOTES = re.compile(r'["\t\n]')
_GAP = re.compile(r"[\s\ufeff]*")  # files joined with cat keep their byte order marks

log = logging.getLogger(__name__)


def read_table(
    path: Path,
    expected: Collection[str] = (),
    may_be_empty: bool = False,
    *,
    encoding: str | None = None,
    needed: Collection[Needed] = (),
    may_lack_all: bool = False,
) -> list[Row]:
    """The rows of the file, each with every column (None where a row lacks one).

    A column whose name differs from one in `expected` only by letter case or spacing gets the expected name. In CSV
    those names also tell the header from a title above it, and every value is text. A CSV row that ends before one of
    the `needed` columns is refused. Other cells that it lacks are read as empty, with a warning.

    If the table `may_lack_all` those names, a value may happen to be one. A header with only one of them then
    has to have more cells than its title, or a blank line above it.
    """
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: cannot read a table from {suffix or 'this'} files; use .jsonl, .csv or .parquet")
    if suffix == ".parquet":
        rows = _read_parquet(path)
    else:
        text = read_text(path, SIZE_LIMIT, encoding)
        is_json = "json" in suffix or (suffix == ".txt" and text.lstrip().startswith(("{", "[")))
        rows = _read_json(path, text) if is_json else _read_csv(path, text, expected, needed, may_lack_all)
    if not rows and not may_be_empty:
        raise InputError(f"{path}: has no rows")
    return with_columns(rows, expected)


def with_columns(rows: list[Row], expected: Collection[str]) -> list[Row]:
    """`rows`, each with every column, under the `expected` spelling of its name."""
    spelling = {_plain(name): name for name in expected}
    columns = dict.fromkeys(name for row in rows for name in row)
    if names := {name: spelling[_plain(name)] for name in columns if name not in expected and _plain(name) in spelling}:
        rows = [_respelt(row, names) for row in rows]
        columns = dict.fromkeys(name for row in rows for name in row)
    return [{name: row.get(name) for name in columns} for row in rows]


def has_column(row: Row, column: str) -> bool:
    """Whether `row` has the column. `outer.inner` names a field of a nested one."""
    outer, _, inner = column.partition(".")
    return column in row or (isinstance(nested := row.get(outer), dict) and has_column(nested, inner))


def cell(row: Row, column: str | None) -> Any:
    """The value in a column, which may be nested, or None."""
    outer, _, inner = (column or "").partition(".")
    if column in row or not isinstance(nested := row.get(outer), dict):
        return row.get(column or "")
    return cell(nested, inner)


def with_cell(row: Row, column: str, value: Any) -> Row:
    """A copy of `row` with another value in a column, which may be nested."""
    outer, _, inner = column.partition(".")
    if column in row or not isinstance(nested := row.get(outer), dict):
        return {**row, column: value}
    return {**row, outer: with_cell(nested, inner, value)}


def _respelt(row: Row, names: dict[str, str]) -> Row:
    respelt: Row = {}
    for column, value in row.items():
        name = names.get(column, column)
        respelt[column if name in row or name in respelt else name] = value
    return respelt


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _read_parquet(path: Path) -> list[Row]:
    check_size(path, SIZE_LIMIT)
    require_extra("train", "pyarrow")
    import pyarrow.parquet

    try:
        return list(pyarrow.parquet.read_table(path).to_pylist())
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{path}: not a readable Parquet file: {one_line(error)}") from error


def _read_json(path: Path, text: str) -> list[Row]:
    decoder, rows, place = json.JSONDecoder(), [], 0
    while (gap := _GAP.match(text, place)) and (start := gap.end()) < len(text):
        try:
            value, place = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from error
        except (RecursionError, ValueError) as error:
            cause = _TOO_DEEP if isinstance(error, RecursionError) else "a number is too long"
            raise InputError(f"{path}, line {_line(text, start)}: {cause}") from error
        if text.count("{", start, place) + text.count("[", start, place) > MOST_DEPTH and is_too_deep(value):
            raise InputError(f"{path}, line {_line(text, start)}: {_TOO_DEEP}")
        found = value if isinstance(value, list) else [value]
        if not all(isinstance(row, dict) for row in found):
            raise InputError(f"{path}, line {_line(text, start)}: each row must be a JSON object")
        rows += found
    return rows


def _line(text: str, place: int) -> int:
    return text.count("\n", 0, place) + 1


def _records(path: Path, text: str, separator: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the number of its last line. `dialect` is for `csv.reader`."""
    csv.field_size_limit(max(csv.field_size_limit(), SIZE_LIMIT - 1))
    reader = csv.reader(io.StringIO(text), delimiter=separator, **dialect)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: not valid CSV ({error}); check its quotes") from error


def _find_header(path: Path, text: str, expected: set[str], may_lack_all: bool) -> tuple[str, int]:
    """Return the separator, and the number of rows above the header.

    The header is the first row with the most expected names.
    """
    best, found = (-1, 0, 0), (",", 0)
    for separator in _SEPARATORS:
        records = _records(path, text[: 2**20], separator, skipinitialspace=True)
        widest = last_line = 0
        for above, (line, cells) in enumerate(islice(records, _TITLE_ROWS)):
            names = {_plain(cell) for cell in cells} - {""}
            merit = (len(names & expected), -above, len(names))
            is_set_apart = len(names) > widest or line - "".join(cells).count("\n") > last_line + 1
            if merit > best and (is_set_apart or merit[0] > 1 or not may_lack_all):
                best, found = merit, (separator, above)
            widest, last_line = max(widest, len(names)), line
    return found


def _cells(path: Path, text: str, separator: str, above: int) -> list[tuple[int, list[str]]]:
    """The header and the rows under it."""
    _, as_written = next(islice(_records(path, text, separator), above, None), (0, []))
    is_spaced = any(cell.startswith(" ") for cell in as_written[1:])  # otherwise leading spaces are part of the values
    try:
        return list(_records(path, text, separator, strict=True, skipinitialspace=is_spaced))[above:]
    except InputError:
        if separator != "\t":
            raise
        # Spreadsheets quote the cells of TSV as they do those of CSV. In plain TSV a quote is text like any other.
        plain = list(_records(path, text, separator, quoting=csv.QUOTE_NONE, skipinitialspace=is_spaced))[above:]
        if plain[0][1][0].startswith('"') or any(map(_NEEDED_QUOTES.search, _QUOTED_CELL.findall(text))):
            raise  # the file has a spreadsheet's quoting, so it is damaged and not plain TSV
        return plain


def _read_csv(
    path: Path, text: str, expected: Collection[str], needed: Collection[Needed], may_lack_all: bool
) -> list[Row]:
    separator, above = _find_header(path, text, set(map(_plain, expected)), may_lack_all)
    if text.lstrip().startswith(_FENCE):  # pasted from Markdown
        text = text.rstrip().removesuffix(_FENCE)
    records = iter(_cells(path, text, separator, above))
    header = [cell.strip() for cell in next(records, (0, []))[1]]
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{path}: the header names the column {twice[0]!r} twice")
    choices = ([_plain(name) for name in ([one] if isinstance(one, str) else one)] for one in needed)
    used = {next((name for name in names if name in map(_plain, header)), None) for names in choices}
    rows, short = list[Row](), []
    for line, cells in records:
        if [cell.removeprefix("\ufeff").strip() for cell in cells] == header:  # files joined with cat
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} fields under a header of {len(header)}; "
                f"put quotes round values that contain {separator!r}"
            )
        if lacking := [name for name in header[len(cells) :] if name]:
            where = f"{path}, row {len(rows) + 1} (line {line})"
            if vital := [name for name in lacking if _plain(name) in used]:
                raise InputError(
                    f"{where}: {vital[0]!r} is missing; for an empty value, end the row with {separator!r}"
                )
            short.append(f"{where}: {lacking[0]!r} is missing, and is read as empty")
        padded = cells + [""] * len(header)
        rows.append({name: cell for name, cell in zip(header, padded, strict=False) if name})
    if short:
        log.warning("%s%s", short[0], f"; {len(short)} rows end early" if short[1:] else "")
    return rows
