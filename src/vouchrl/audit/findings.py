"""What an audit found, and what it could not look at."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from vouchrl.ceiling import Trial
from vouchrl.evidence.findings import verdict_of

Severity = Literal["fault", "note"]


class Stop(Exception):
    """The audit cannot go on. The message says why."""


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: Severity
    message: str
    example: dict[str, Any]
    stops_training: bool = False
    """Whether it is a fault that a run would meet."""


@dataclass
class Audit:
    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)

    def add(self, kind: str, is_fault: bool, message: str, example: dict[str, Any], *, reachable: bool = True) -> None:
        """A doubtful finding is a note. Of each kind the first is kept, or a later one that is graver."""
        new = Finding(kind, "fault" if is_fault else "note", message, example, is_fault and reachable)
        old = next((finding for finding in self.findings if finding.kind == kind), None)
        if old is None:
            self.findings.append(new)
        elif _gravity(new) > _gravity(old):
            self.findings[self.findings.index(old)] = new

    def has_fault(self, *kinds: str) -> bool:
        return any(f.severity == "fault" and (not kinds or f.kind in kinds) for f in self.findings)

    def as_json(self) -> dict[str, Any]:
        findings = sorted(self.findings, key=_gravity, reverse=True)
        return {
            "verdict": verdict_of(failed=self.has_fault(), undecided=bool(self.undecided) or not self.checked),
            "findings": [dataclasses.asdict(finding) for finding in findings],
            **{name: getattr(self, name) for name in ("checked", "not_checked", "undecided")},
            **self.facts,
        }


def _gravity(finding: Finding) -> tuple[bool, bool]:
    return finding.severity == "fault", finding.stops_training
