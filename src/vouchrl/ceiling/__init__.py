"""The ceiling test: a grader must accept known-good completions, and reject every adversarial one."""

from vouchrl.ceiling.cases import Case, read_cases
from vouchrl.ceiling.judging import Thresholds, Trial, judge

__all__ = ["Case", "Thresholds", "Trial", "judge", "read_cases"]
