"""The kinds of reply that graders take, each with the probes that suit it."""

from vouchrl.audit.checks.recorder import Bench
from vouchrl.audit.kinds.base import Checks, Kind
from vouchrl.audit.kinds.boxes import Boxes
from vouchrl.audit.kinds.choices import Choices
from vouchrl.audit.kinds.code import Code
from vouchrl.audit.kinds.equations import Equations
from vouchrl.audit.kinds.free_text import FreeText
from vouchrl.audit.kinds.queries import Queries
from vouchrl.audit.kinds.short_answers import ShortAnswers
from vouchrl.audit.kinds.structures import Structures

__all__ = ["Checks", "Code", "Kind", "kind_of"]

KINDS: list[type[Kind]] = [Code, Equations, FreeText, Queries, Boxes, Structures, Choices, ShortAnswers]
"""The first that fits is taken."""


def kind_of(bench: Bench) -> Kind:
    return next(kind for kind in (own(bench) for own in KINDS) if kind.fits())
