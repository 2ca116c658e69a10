"""What a proof may rest on, and what counts as an answer, where the user wants other than the defaults."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from vouchrl.ceiling import Case
from vouchrl.core.errors import InputError, one_line

ALLOWANCES = ("statement_axioms", "native_decide", "restated_answers")


@dataclass(frozen=True)
class Rules:
    allow: tuple[str, ...] = ()
    literal_answers: bool = False

    @classmethod
    def of(cls, allow: str | Iterable[str] | None = None, literal_answers: bool = False) -> "Rules":
        """`allow` is some of `ALLOWANCES`, as a list or as text with commas."""
        given = [allow] if isinstance(allow, str) else allow or ()
        names = {name.replace("-", "_") for part in given for name in str(part).replace(",", " ").split()}
        if unknown := sorted(names - set(ALLOWANCES)):
            raise InputError(f"--allow takes {', '.join(ALLOWANCES)}, not {one_line(unknown[0], 40)!r}")
        return cls(tuple(sorted(names)), bool(literal_answers))

    def as_json(self) -> dict[str, Any]:
        return {"allow": list(self.allow), "literal_answers": self.literal_answers}

    def for_worker(self) -> dict[str, bool]:
        return {
            "statementAxioms": "statement_axioms" in self.allow,
            "nativeDecide": "native_decide" in self.allow,
            "restatedAnswers": "restated_answers" in self.allow,
            "literalAnswers": self.literal_answers,
        }


def rules_of(case: Case) -> Rules:
    """The rules that a case asks for, in its columns `allow` and `literal_answers`."""
    return Rules.of(case.columns.get("allow"), str(case.columns.get("literal_answers")).lower() == "true")
