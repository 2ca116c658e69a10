"""Checking a run's claims in order of cost. Nothing is loaded from a run, or executed, once one of them fails."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vouchrl.core.text import StrPath
from vouchrl.evidence.claims import OF_A_RUN, Claims
from vouchrl.evidence.record import Record
from vouchrl.runs.integrity import failing
from vouchrl.runs.plans import Plan, read_plan
from vouchrl.train.compat import require_supported
from vouchrl.train.task_checks import Given, check_without_model, read_given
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
    parent: Sequence[Path] = ()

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
    given = read_given(options.data, record.path.parent)
    tasks = check_without_model(record, claims, given, may_search=options.full)
    about: dict[str, Any] = {}
    if tasks is not None and not claims.any_fails:
        of_parent = functools.partial(_verify_parent, verify, tasks.plan, options, given)
        with failing(claims["start"]):
            about = check_parent(record, tasks.plan, claims, options.parent, of_parent)
    if tasks is None or claims.any_fails or not options.required:
        return about
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    require_supported()
    from vouchrl.verify.recomputing import Recomputing

    return about | Recomputing(record, tasks, claims, options).run()


def _verify_parent(
    verify: Callable[..., dict[str, Any]],
    child: Plan,
    options: Options,
    given: Given,
    folder: Path,
    ancestors: Sequence[Path],
) -> dict[str, Any]:
    """The reader's data goes to whichever run is bound to it. Graders and a server go to a parent that had the same."""
    plan = read_plan(folder)

    def is_same(prefix: str) -> bool:
        own, theirs = ({n: v for n, v in one["bound"].items() if n.startswith(prefix)} for one in (child, plan))
        return options.full and own == theirs

    bound = (plan["bound"].get("data"), plan["bound"].get("eval_data"))
    return verify(
        folder,
        full=options.full,
        model=options.model,
        parent=ancestors,
        data=[path for sha256, (path, _) in given.items() if sha256 in bound or "parent" in plan],
        reward=options.reward if is_same("reward.") else (),
        gym_url=options.gym_url if is_same("env.") else None,
    )
