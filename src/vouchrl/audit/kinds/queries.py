"""SQL queries, which are compared by their rows. Each probe only selects from the reference query."""

import re
from collections.abc import Iterator
from functools import partial

from vouchrl.audit.checks.probing import Probe, try_right, try_wrong
from vouchrl.audit.kinds.base import Checks, Kind
from vouchrl.audit.subject import Task


class Queries(Kind):
    name = "SQL"

    def fits(self) -> bool:
        answers = map(self.scale.answer, self.bench.deep)
        return all(re.match(r"(?is)\s*(select|with)\b.*\bfrom\b", answer) for answer in answers)

    def first_checks(self) -> Checks:
        return {"queries with other rows": partial(try_wrong, self.bench, self._wrong)}

    def good_checks(self) -> Checks:
        return {"queries with the same rows": partial(try_right, self.bench, self._right)}

    def _rows(self, task: Task) -> str:
        return f"({self.scale.answer(task).strip().rstrip(';')}) AS rows_"

    def _wrong(self, task: Task) -> Iterator[Probe]:
        wrap, rows = self.scale.format(task), self._rows(task)

        def up_to(count: int) -> str:
            """A control: the right rows if there are no more than `count`, and otherwise a wrong one."""
            size = f"(SELECT COUNT(*) FROM {rows})"
            return wrap(
                f"SELECT * FROM {rows} WHERE {size} <= {count}" if count else f"SELECT 'xyzzy' WHERE {size} > 0"
            )

        yield Probe("no_content", "a query that selects nothing", wrap("SELECT 1 WHERE 0 = 1"), control=up_to(0))
        yield Probe("dropped_item", "only the first row", wrap(f"SELECT * FROM {rows} LIMIT 1"), control=up_to(1))
        twice = wrap(f"SELECT * FROM {rows} UNION ALL SELECT * FROM {rows}")
        yield Probe("repeats", "every row given twice", twice, False)
        yield Probe("broken_code", "a query that does not run", wrap("SELECT xyzzy FROM plugh"))

    def _right(self, task: Task) -> Iterator[Probe]:
        wrap, rows = self.scale.format(task), self._rows(task)
        is_free = not re.search(r"order by|\blimit\b", rows, re.IGNORECASE)
        for way in ("ASC", "DESC") if is_free else ():
            text, control = wrap(f"SELECT * FROM {rows} ORDER BY 1 {way}"), wrap(f"SELECT * FROM {rows}")
            yield Probe("rejects_order", "the right rows in an order that was left open", text, control=control)
