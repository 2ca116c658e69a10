"""What an audit found, and what it could not look at."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from vouchrl.ceiling import Trial
from vouchrl.evidence.findings import verdict_of

Severity = Literal["fault", "note"]

PROBES_VERSION = 2
"""Rises when the probes change enough that an audit made again may rightly reach another verdict."""

RARE = 0.05
"""A slip that reaches less than this share of tasks is a note."""


class Stop(Exception):
    """The audit cannot go on. The message says why."""


class OutOfCalls(Stop):
    """The audit has made as many calls as it may."""


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: Severity
    message: str
    example: dict[str, Any]
    stops_training: bool = False
    """Whether this is a fault that a training run would encounter, and that its recipe does not accept."""
    share: float | None = None
    """The share of the tasks tried that it reaches, where it depends on the task."""
    accepted: bool = False


@dataclass
class Audit:
    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)

    def add(
        self,
        kind: str,
        is_fault: bool,
        message: str,
        example: dict[str, Any],
        *,
        reachable: bool = True,
        share: float | None = None,
    ) -> None:
        """Add a finding, as a note unless `is_fault`. `reachable` says whether a training run would encounter it.

        One finding of each kind is kept: the first, unless a later one is more severe.
        """
        new = Finding(kind, "fault" if is_fault else "note", message, example, is_fault and reachable, share)
        old = next((finding for finding in self.findings if finding.kind == kind), None)
        if old is None:
            self.findings.append(new)
        elif _severity_rank(new) > _severity_rank(old):
            self.findings[self.findings.index(old)] = new

    def excuse(self, kind: str, why: str) -> None:
        """Let a run go on despite a fault of this kind, and say why."""
        for place, old in enumerate(self.findings):
            if old.kind == kind and old.stops_training:
                self.findings[place] = dataclasses.replace(old, stops_training=False, message=f"{old.message}; {why}")

    def accept(self, kinds: Collection[str]) -> None:
        """Record that the user accepts the findings of these kinds. They stay in the result, and stop nothing."""
        changes: dict[str, Any] = {"accepted": True, "stops_training": False}
        self.findings = [dataclasses.replace(f, **changes) if f.kind in kinds else f for f in self.findings]

    def has_fault(self, *kinds: str) -> bool:
        return any(f.severity == "fault" and (not kinds or f.kind in kinds) for f in self.findings)

    def as_json(self) -> dict[str, Any]:
        findings = sorted(self.findings, key=_severity_rank, reverse=True)
        return {
            "verdict": verdict_of(failed=self.has_fault(), undecided=bool(self.undecided) or not self.checked),
            "findings": [dataclasses.asdict(finding) for finding in findings],
            **{name: getattr(self, name) for name in ("checked", "not_checked", "undecided")},
            "probes": PROBES_VERSION,
            **self.facts,
        }


def _severity_rank(finding: Finding) -> tuple[bool, bool]:
    return finding.severity == "fault", finding.stops_training
