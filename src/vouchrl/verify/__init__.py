"""Checking a record again from its raw files. Only `replay` and `regrade` import torch."""

from vouchrl.verify.inspection import inspect
from vouchrl.verify.records import verify

__all__ = ["inspect", "verify"]
