"""A policy in a standalone executable that writes its own successor, and the audit of its lineage."""

from vouchrl.native.api import build, lineage

__all__ = ["build", "lineage"]
