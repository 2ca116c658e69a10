"""Writing a report, for which each record is verified again."""

from collections.abc import Sequence
from pathlib import Path

from vouchrl.core.errors import InputError
from vouchrl.core.text import StrPath
from vouchrl.evidence.files import require_folder_for
from vouchrl.evidence.record import RECORD, REPORT
from vouchrl.report import write_report
from vouchrl.verify.records import record_path, verify

_OUR_MARK = b'<meta name="generator" content="vouchrl">'


def report(paths: Sequence[StrPath], out: Path | None = None, key: StrPath | None = None) -> Path:
    """Write the page to `out`. By default it goes in the run's folder, or in the current one for several runs."""
    sources = [record_path(path) for path in paths]
    if out is None:
        out = sources[0].with_name(REPORT) if [source.name for source in sources] == [RECORD] else Path(REPORT)
    elif out.is_dir() or not out.suffix:
        out /= REPORT
    for source in sources:
        folder, is_own_page = source.parent.resolve(), source.name == RECORD and out.name == REPORT
        if folder in out.resolve().parents and not (is_own_page and out.resolve().parent == folder):
            raise InputError(
                f"{out} is inside {source.parent}, whose record would then no longer fit; choose another --out"
            )
    require_folder_for(out)
    is_in_record = any(out.resolve().parent == source.parent.resolve() for source in sources)
    if out.exists() and not is_in_record:
        with out.open("rb") as file:
            if _OUR_MARK not in file.read(1024):
                raise InputError(f"{out} is not a vouchrl report, and would be overwritten; choose another --out")
    return write_report([(source, verify(source.parent, key=key)) for source in sources], out)
