"""Rendering the page. All text is escaped, and the page's content security policy forbids scripts and requests."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vouchrl.core.errors import MALFORMED, CheckFailed, described
from vouchrl.core.text import size_text
from vouchrl.evidence.claims import OF_A_RUN, Claims
from vouchrl.evidence.files import write_atomically
from vouchrl.evidence.record import RECORD, REPORT, Record
from vouchrl.report.curves import charts_of
from vouchrl.report.figures import Figures
from vouchrl.report.summary import Summary, summarise
from vouchrl.runs.integrity import check_run
from vouchrl.runs.layout import LEDGER
from vouchrl.runs.plans import differing_settings, shown_setting

_MOST_AT_ONCE = 2**30  # bytes of the ledger

log = logging.getLogger(__name__)


@functools.cache
def load_templates() -> Any:
    import jinja2

    loader = jinja2.PackageLoader("vouchrl.report", ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    templates.filters |= {"size": size_text, "setting": shown_setting}
    templates.get_template("result.html")
    return templates.get_template("page.html")


def write_report(records: Sequence[tuple[Path, dict[str, Any]]], out: Path) -> Path:
    """Write one page for these records, each given with its verdict. The curves of several runs are overlaid."""
    return _write([summarise(source, verdict) for source, verdict in records], out)


def _write(summaries: list[Summary], out: Path) -> Path:
    import jinja2

    try:
        plans = [summary.plan for summary in summaries if summary.plan]
        differing = differing_settings(plans) if len(plans) == len(summaries) > 1 else None
        page = load_templates().render(runs=summaries, charts=charts_of(summaries), differing=differing)
    except (jinja2.TemplateError, *MALFORMED) as error:  # a record may come from an untrusted source
        raise CheckFailed(f"a record is too malformed to show: {described(error)}") from error
    write_atomically(out, page.encode(errors="replace"))
    return out


class RunPage:
    """The page that a run keeps in its own folder. It reads each step of the ledger once."""

    def __init__(self, run: Path) -> None:
        self._run, self._figures, self._read = run, Figures(), 0

    def _has_too_much_to_read(self) -> bool:
        size = sum(path.stat().st_size for path in (self._run / LEDGER).iterdir())
        if not (is_too_much := size - self._read > _MOST_AT_ONCE):
            self._read = size
        return is_too_much

    def refresh(self) -> None:
        """While the run goes on. Someone may be writing the page too, and a page is never worth a failed run."""
        if not self._has_too_much_to_read():
            with contextlib.suppress(OSError, CheckFailed):
                _write([summarise(self._run / RECORD, {}, self._figures)], self._run / REPORT)

    def close(self, record: Record) -> None:
        """The run's files were hashed when sealed, so they are not all read again."""
        self._read = 0  # the checks read the whole ledger
        if self._has_too_much_to_read():
            log.info("the ledger is too large to keep every rank waiting for a page; `vouchrl report` writes one")
            (self._run / REPORT).unlink(missing_ok=True)
            return
        check_run(record, claims := Claims(OF_A_RUN))
        claims["files"].cannot("`vouchrl verify` reads them again")
        _write([summarise(record.path, claims.as_json(), self._figures)], self._run / REPORT)


def write_report_of_closed_run(record: Record) -> None:
    """Write the page for a run that has just closed."""
    RunPage(record.path.parent).close(record)
