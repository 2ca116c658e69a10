"""A fixed list of claims, each with its own findings. All that `verify` says is about one of them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from vouchrl.evidence.findings import Findings

Status = Literal["holds", "fails", "inconclusive", "not_checked"]

_DEPENDS = "it rests on another claim, which could not be decided"
_STOPPED = "the checks stopped at a claim that fails"


@dataclass(kw_only=True)
class Claim(Findings):
    name: str
    statement: str
    flag: str | None = None
    """The option of `verify` that checks it in full. None if it is always checked."""
    is_required: bool = False
    """Whether the reader asked for it, so that failing to check it makes the verdict inconclusive."""
    is_shown: bool = False
    is_blocked: bool = False
    is_made: bool = True

    def holds(self, how: str) -> None:
        """The whole claim has been checked."""
        self.checked.append(how)
        self.is_shown = True

    def holds_in_part(self, how: str) -> None:
        """As much of the claim has been checked as the reader asked for, and that is not all of it."""
        self.checked.append(how)
        self.is_blocked = True

    def cannot(self, why: str) -> None:
        """Some of the claim can be neither shown nor refuted."""
        texts = self.undecided if self.is_required else self.not_checked
        if not any(text.startswith(f"{self.name}: ") for text in texts):
            texts.append(f"{self.name}: {why}")
        self.is_blocked = True

    def not_made(self, why: str) -> None:
        self.not_checked.append(f"{self.name}: {why}")
        self.is_made = False

    @property
    def is_open(self) -> bool:
        return self.is_made and not (self.problems or self.undecided or self.is_blocked or self.is_shown)

    @property
    def status(self) -> Status:
        if self.problems or self.undecided:
            return "fails" if self.problems else "inconclusive"
        return "holds" if self.is_shown and not self.is_blocked else "not_checked"

    def entry(self) -> dict[str, Any]:
        texts = self.problems or self.undecided or [*self.checked, *self.not_checked]
        how = "; ".join(text.removeprefix(f"{self.name}: ") for text in texts[:6])
        how += f"; and {len(texts) - 6} more" if len(texts) > 6 else ""
        return {"name": self.name, "claim": self.statement, "status": self.status, "how": how, "flag": self.flag}


class Claims(dict[str, Claim]):
    """The claims of one record, by name."""

    def __init__(self, table: Iterable[tuple[str, str, str | None]], required: Collection[str] = ()) -> None:
        """`table` has each claim's name, statement and flag."""
        for name, statement, flag in table:
            self[name] = Claim(name=name, statement=statement, flag=flag, is_required=name in required)
        self.warnings: list[str] = []
        """What is true of the record, and that a reader would not expect of one that passes."""

    @property
    def any_fails(self) -> bool:
        return any(claim.problems for claim in self.values())

    def as_json(self) -> dict[str, Any]:
        """Call it once, when the checks are over."""
        for claim in self.values():
            if claim.is_open and (claim.is_required or not claim.flag) and self.any_fails:
                claim.not_checked.append(f"{claim.name}: {_STOPPED}")
            elif claim.is_open and claim.is_required:
                claim.cannot(_DEPENDS)
            elif claim.is_open:
                claim.not_checked.append(f"{claim.name}: `vouchrl verify {claim.flag or 'FOLDER'}` checks it")
        merged = Findings()
        for name, texts in merged.lists().items():
            texts += [text for claim in self.values() for text in claim.lists()[name]]
            texts.sort(key=lambda text: text.endswith((_DEPENDS, _STOPPED)))  # causes come before their effects
        if spans := [(claim.first_bad_step, claim.bad_span) for claim in self.values() if claim.bad_span]:
            merged.first_bad_step, merged.bad_span = min(spans, key=lambda found: found[1][::-1])
        return merged.as_json() | {"claims": [claim.entry() for claim in self.values()], "warnings": self.warnings}


OF_ANY_RECORD = (
    ("files", "The files are as they were signed", None),
    ("signer", "The signer holds the given key", "--key"),
)
OF_A_RESULT = (*OF_ANY_RECORD, ("result", "The result follows from its own cases", None))
OF_A_RUN = (
    *OF_ANY_RECORD,
    ("start", "The start is the named model", "--full"),
    ("settings", "The settings and graders shown are those used", "--full"),
    ("tasks", "Tasks, order and seeds follow from the plan", "--full"),
    ("text", "Text and tokens agree with the task", "--full"),
    ("samples", "Samples were drawn fairly", "--full"),
    ("rewards", "The scores are those that the graders give", "--regrade"),
    ("advantages", "Advantages follow from scores", None),
    ("updates", "Updates follow from the episodes", "--replay all"),
    ("model", "The model that people load is the one replayed", "--full"),
    ("held_out_tasks", "Held-out tasks were not trained on", "--full"),
    ("held_out_scores", "Held-out scores are the model's", "--full"),
    ("audit", "The audit's verdict is the audit's", "--full"),
)
