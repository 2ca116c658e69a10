"""Records as one self-contained page. The verdict is given to it as data."""

from vouchrl.report.page import write_report, write_report_of_closed_run

__all__ = ["write_report", "write_report_of_closed_run"]
