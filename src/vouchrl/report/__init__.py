"""Rendering records as one self-contained HTML page. The caller supplies each record's verdict."""

from vouchrl.report.page import write_report, write_report_of_closed_run

__all__ = ["write_report", "write_report_of_closed_run"]
