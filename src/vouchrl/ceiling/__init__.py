"""The two-sided test of a grader: it must accept what is known to be good, and nothing adversarial."""

from vouchrl.ceiling.cases import Case, read_cases
from vouchrl.ceiling.judging import Thresholds, Trial, judge

__all__ = ["Case", "Thresholds", "Trial", "judge", "read_cases"]
