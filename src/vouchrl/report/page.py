"""Rendering the page. All text is escaped, and the page's content security policy forbids scripts and requests."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vouchrl.core.errors import MALFORMED, CheckFailed, described
from vouchrl.core.text import size_text
from vouchrl.evidence.claims import OF_A_RUN, Claims
from vouchrl.evidence.files import write_atomically
from vouchrl.evidence.record import REPORT, Record
from vouchrl.report.curves import charts_of
from vouchrl.report.summary import summarise
from vouchrl.runs.integrity import check_run
from vouchrl.runs.layout import LEDGER

_LARGEST_LEDGER = 2**30

log = logging.getLogger(__name__)


@functools.cache
def load_templates() -> Any:
    import jinja2

    loader = jinja2.PackageLoader("vouchrl.report", ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    templates.filters["size"] = size_text
    templates.get_template("result.html")
    return templates.get_template("page.html")


def write_report(records: Sequence[tuple[Path, dict[str, Any]]], out: Path) -> Path:
    """Write one page for these records, each given with its verdict. The curves of several runs are overlaid."""
    import jinja2

    summaries = [summarise(source, verdict) for source, verdict in records]
    try:
        page = load_templates().render(runs=summaries, charts=charts_of(summaries))
    except (jinja2.TemplateError, *MALFORMED) as error:  # a record may come from an untrusted source
        raise CheckFailed(f"a record is too malformed to show: {described(error)}") from error
    write_atomically(out, page.encode(errors="replace"))
    return out


def write_report_of_closed_run(record: Record) -> None:
    """Write the page for a run that has just closed.

    Its files were hashed when sealed, so they are not all read again.
    """
    if sum(path.stat().st_size for path in record.path.with_name(LEDGER).iterdir()) > _LARGEST_LEDGER:
        log.info("the ledger is too large to keep every rank waiting for a page; `vouchrl report` writes one")
        return
    check_run(record, claims := Claims(OF_A_RUN))
    claims["files"].cannot("`vouchrl verify` reads them again")
    write_report([(record.path, claims.as_json())], record.path.with_name(REPORT))
