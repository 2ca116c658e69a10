"""Checking a run's claims in order of cost. Nothing is loaded from a run, or executed, once one of them fails."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from vouchrl.core.text import StrPath
from vouchrl.evidence.claims import OF_A_RUN, Claims
from vouchrl.evidence.record import Record
from vouchrl.runs.integrity import check_run, failing
from vouchrl.runs.plans import Plan, read_plan
from vouchrl.verify.tasks import RunData, TaskCheck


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

    @property
    def required(self) -> set[str]:
        names = {name for name, _, _ in OF_A_RUN if name != "signer"} if self.full else set()
        names |= {"start", "updates"} if self.spot else set()
        return names | ({"updates"} if self.replay else set()) | ({"rewards"} if self.regrade else set())


def check_claims(record: Record, claims: Claims, options: Options) -> dict[str, Any]:
    """Call it once the record's files have been checked. Returns further keys for `verify`'s JSON."""
    run, tasks = record.path.parent, None
    given = RunData.read(options.data)
    if not claims.any_fails:
        with failing(claims["files"]):
            plan = read_plan(run)
        if not claims.any_fails and not claims["files"].undecided:
            with failing(claims["tasks"]):
                data = RunData(run, plan, given, options.full, claims)
                tasks = TaskCheck(record, plan, data, claims)
    if not claims["files"].undecided:
        check_run(record, claims, tasks.follow if tasks else lambda step: None)
    if tasks is None or claims["files"].status in ("fails", "inconclusive"):
        return {}
    with failing(claims["tasks"]):
        tasks.conclude()
    if claims.any_fails or not options.required:
        return {}
    from vouchrl.train.compat import require_supported

    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    require_supported()
    with ExitStack() as stack:
        return _check_further(record, plan, data, tasks, claims, options, stack)


def _check_further(
    record: Record, plan: Plan, data: RunData, tasks: TaskCheck, claims: Claims, options: Options, stack: ExitStack
) -> dict[str, Any]:
    from vouchrl.runs import held_out
    from vouchrl.runs.ledger import read_steps
    from vouchrl.runs.plans import origin
    from vouchrl.train.allocator import keep_freed_memory
    from vouchrl.verify import models
    from vouchrl.verify.audits import audit_again
    from vouchrl.verify.held_out_scores import ScoreCheck
    from vouchrl.verify.regrade import Grading, regrade_run, unless_it_cannot
    from vouchrl.verify.replay import replay_run
    from vouchrl.verify.text import check_text, run_chat

    run, about, chat, grading, told = record.path.parent, dict[str, Any](), None, None, 0
    with unless_it_cannot(*(claims[name] for name in ("start", "text", "rewards") if claims[name].is_required)):
        chat = run_chat(run, plan) if options.full or options.regrade or options.spot else None
    if chat and options.full:
        with unless_it_cannot(claims["text"]):
            batches = (rows for step in read_steps(run, origin(plan)) for rows in step.batches())
            told = check_text(batches, plan, chat, claims["text"])
    if chat and claims["rewards"].is_required and not claims.any_fails:
        with unless_it_cannot(claims["rewards"]):
            grading = Grading(run, plan, chat, data, options.gym_url, options.reward, stack)
            regrade_run(grading, claims)
    if options.full and not claims.any_fails:
        _conclude_text(plan, told, claims)
        if grading and claims["audit"].is_made:
            with unless_it_cannot(claims["audit"]):
                audit_again(grading, claims["audit"])
    if claims.any_fails or not claims["updates"].is_required:
        return about

    keep_freed_memory()
    scores = ScoreCheck(record, plan, grading, claims) if options.full and claims["held_out_scores"].is_made else None
    if chat and claims["start"].is_required:
        start = None
        with unless_it_cannot(claims["start"]):
            start = models.load_start(run, plan, options.model, chat, claims)
        if scores and not claims.any_fails:
            with unless_it_cannot(claims["held_out_scores"]):
                scores.check_model("before", start)
                scores.check_constant()
        del start
    if not claims.any_fails:
        most = options.replay if isinstance(options.replay, int) else None
        about = replay_run(record, plan, claims, most, options.spot, options.model)
    if claims["start"].is_required and not claims.any_fails:
        final = models.check_shipped(record, plan, options.model, claims)
        if scores and not claims.any_fails:
            with unless_it_cannot(claims["held_out_scores"]):
                scores.check_model("after", final)
            scores.conclude()
            if claims["held_out_tasks"].is_open and scores.played:
                tasks.judge_server_tasks({n: scores.played[n] for n in held_out.SCORES if n in scores.played})
    if all(claims[name].status == "holds" for name in ("rewards", "updates")) and options.full:
        claims["settings"].holds("the plan agrees with itself and its files, and its settings give the run again")
    return about


def _conclude_text(plan: Plan, count: int, claims: Claims) -> None:
    claim = claims["text"]
    if plan["env"]["kind"] == "server" and claims["rewards"].status == "holds":
        claim.holds("every episode, played again on the server, has the same text and tokens")
    elif plan["env"]["kind"] == "server":
        claim.cannot("only the server can show that it said what the episodes have")
    elif count and claim.is_open:
        claim.holds(f"{count} episodes have the prompts of their rows, and the tokens of their text")
