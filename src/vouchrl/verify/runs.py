"""Checking a run's claims in order of cost. Nothing is loaded from a run, or executed, once one of them fails."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vouchrl.core.text import StrPath
from vouchrl.evidence.claims import OF_A_RUN, Claims
from vouchrl.evidence.record import Record
from vouchrl.runs.integrity import failing
from vouchrl.train.compat import require_supported
from vouchrl.train.task_checks import check_without_model, read_given
from vouchrl.verify.parents import check_parent


@dataclass(frozen=True)
class Options:
    """The keywords of `verify` that concern a run."""

    full: bool
    spot: int | None
    replay: int | str | None
    regrade: bool
    gym_url: str | None
    model: str | None
    reward: Sequence[str]
    data: Sequence[StrPath]
    parent: StrPath | None = None

    @property
    def required(self) -> set[str]:
        names = {name for name, _, _ in OF_A_RUN if name != "signer"} if self.full else set()
        names |= {"start", "updates"} if self.spot else set()
        return names | ({"updates"} if self.replay else set()) | ({"rewards"} if self.regrade else set())


def check_claims(
    record: Record, claims: Claims, options: Options, verify: Callable[..., dict[str, Any]]
) -> dict[str, Any]:
    """Call it once the record's files have been checked. Returns further keys for `verify`'s JSON.

    `verify` is for the run's parent, which is replayed only with `full`.
    """
    tasks = check_without_model(record, claims, read_given(options.data), may_search=options.full)
    about: dict[str, Any] = {}
    if tasks is not None and not claims.any_fails:
        of_parent = functools.partial(verify, full=options.full, model=options.model)
        with failing(claims["start"]):
            about = check_parent(record, tasks.plan, claims, options.parent, of_parent)
    if tasks is None or claims.any_fails or not options.required:
        return about
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    require_supported()
    from vouchrl.verify.recomputing import Recomputing

    return about | Recomputing(record, tasks, claims, options).run()
