"""What a check found. Absent evidence never passes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Verdict = Literal["pass", "fail", "inconclusive"]

EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}

_MOST_PROBLEMS = 100


def verdict_of(*, failed: bool, undecided: bool) -> Verdict:
    return "fail" if failed else "inconclusive" if undecided else "pass"


def outcome_of_audit(audit: Mapping[str, Any]) -> str:
    """The audit of a run, in words. The run went on, so any faults that it found were warnings."""
    kinds = [str(finding.get("kind")) for finding in audit.get("findings", []) if finding["severity"] == "fault"]
    return f"warnings ({', '.join(kinds)})" if kinds else str(audit["verdict"])


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)
    """Checks that were requested, but that could neither pass nor fail."""
    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    """Checks that were not requested."""
    first_bad_step: int | None = None
    bad_span: list[int] | None = None
    """The first and last step of the smallest range that is known to contain the first fault."""

    @property
    def verdict(self) -> Verdict:
        return verdict_of(failed=bool(self.problems), undecided=bool(self.undecided) or not self.checked)

    def problem(self, text: str, step: int | None = None, span: tuple[int, int] | None = None) -> None:
        if len(self.problems) < _MOST_PROBLEMS:
            self.problems.append(text)
        if step is not None and (self.first_bad_step is None or step < self.first_bad_step):
            self.first_bad_step, self.bad_span = step, list(span or (step, step))

    def lists(self) -> dict[str, list[str]]:
        return {name: getattr(self, name) for name in ("problems", "undecided", "checked", "not_checked")}

    def as_json(self) -> dict[str, Any]:
        return {"verdict": self.verdict, **vars(self)}
