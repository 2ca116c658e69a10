"""What the verifier says of a completion."""

from dataclasses import dataclass, field
from typing import Any

from vouchrl.ceiling.judging import Outcome


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    """An outcome of `error` says nothing about whether the proof is right."""
    reasons: list[str] = field(default_factory=list)
    """Stable codes. docs/lean.md lists them."""
    stage: str | None = None
    detail: str = ""
    messages: list[dict[str, Any]] = field(default_factory=list)
    """Lean's messages, each with a `severity`, a `text`, and a `line` and `column` in `code`."""
    code: str = ""
    """The file that was checked."""
    seconds: float = 0.0
    axioms: list[str] = field(default_factory=list)
    """What an accepted proof rests on beyond the standard axioms. It is empty unless the user has allowed some."""

    @property
    def is_bad_statement(self) -> bool:
        return "bad_statement" in self.reasons

    @property
    def explanation(self) -> str:
        """Why it was not accepted, for a person or a policy to read."""
        errors = [f"line {m['line']}: {m['text']}" for m in self.messages if m["severity"] == "error"]
        reason = ": ".join(filter(None, [" ".join(self.reasons).replace("_", " "), self.detail]))
        return "\n".join(errors if self.outcome == "rejected" and errors else [reason, *errors])
