"""The checks of a run that load its tokenizer, its graders and its models. One model is in memory at a time."""

import gc
from contextlib import ExitStack
from typing import Any

from vouchrl.evidence.claims import Claims
from vouchrl.evidence.record import Record
from vouchrl.runs.held_out import SCORES
from vouchrl.runs.ledger import read_steps
from vouchrl.runs.model_files import saved_models
from vouchrl.runs.plans import origin
from vouchrl.train.allocator import keep_freed_memory
from vouchrl.train.rollouts.chat import Chat
from vouchrl.train.task_checks import TaskCheck
from vouchrl.verify.audits import audit_again
from vouchrl.verify.held_out_scores import ScoreCheck
from vouchrl.verify.regrade import Grading, regrade_run, unless_it_cannot
from vouchrl.verify.replay import replay_run
from vouchrl.verify.runs import Options
from vouchrl.verify.shipped import ShippedCheck
from vouchrl.verify.start import StartCheck
from vouchrl.verify.text import check_text, run_chat


class Recomputing:
    def __init__(self, record: Record, tasks: TaskCheck, claims: Claims, options: Options) -> None:
        self._record, self._tasks, self._claims, self._options = record, tasks, claims, options
        self._run, self._plan = record.path.parent, tasks.plan
        self._chat: Chat | None = None
        self._grading: Grading | None = None
        self._scores: ScoreCheck | None = None
        self._agreeing = 0
        self._about: dict[str, Any] = {}
        self._replayed = set[str]() if saved_models(record) else None

    def run(self) -> dict[str, Any]:
        """Returns further keys for `verify`'s JSON."""
        claims = self._claims
        with ExitStack() as self._stack:
            stages = [
                ("text", self._check_text),
                ("rewards", self._regrade),
                ("text", self._conclude_text),
                ("audit", self._audit),
                ("start", self._check_start),
                ("updates", self._replay),
                ("start", self._check_end),
            ]
            for name, stage in stages:
                if claims[name].is_required and not claims.any_fails:
                    with unless_it_cannot(claims[name]):
                        stage()
                    if stage in (self._check_start, self._replay):
                        gc.collect()  # a model is held by cycles of references
        if self._options.full and all(claims[name].status == "holds" for name in ("rewards", "updates")):
            claims["settings"].holds("the plan agrees with itself and its files, and its settings give the run again")
        return self._about

    @property
    def chat(self) -> Chat:
        self._chat = self._chat or run_chat(self._run, self._plan)
        return self._chat

    def _check_text(self) -> None:
        batches = (rows for step in read_steps(self._run, origin(self._plan)) for rows in step.batches())
        self._agreeing = check_text(batches, self._plan, self.chat, self._claims["text"])

    def _regrade(self) -> None:
        given = (self._tasks.data, self._options.gym_url, self._options.reward, self._stack)
        self._grading = Grading(self._run, self._plan, self.chat, *given)
        regrade_run(self._grading, self._claims)

    def _conclude_text(self) -> None:
        claim = self._claims["text"]
        if self._plan["env"]["kind"] != "server":
            if self._agreeing and claim.is_open:
                claim.holds(f"{self._agreeing} episodes have the prompts of their rows, and the tokens of their text")
        elif self._claims["rewards"].status == "holds":
            claim.holds("every episode, played again on the server, has the same text and tokens")
        else:
            claim.cannot("only the server can show that it said what the episodes have")

    def _audit(self) -> None:
        if self._grading and self._claims["audit"].is_made:
            audit_again(self._grading, self._claims["audit"], self._claims.warnings)

    def _check_start(self) -> None:
        keep_freed_memory()
        if self._options.full and self._claims["held_out_scores"].is_made:
            self._scores = ScoreCheck(self._record, self._plan, self._grading, self._claims)
        model = StartCheck(self._run, self._plan, self._options.model, self.chat, self._claims).run()
        if self._scores and not self._claims.any_fails:
            with unless_it_cannot(self._claims["held_out_scores"]):
                self._scores.check_model("before", model)
                self._scores.check_constant()

    def _replay(self) -> None:
        keep_freed_memory()
        options = self._options
        most = options.replay if isinstance(options.replay, int) else None
        given = (most, options.spot, options.model, self._replayed)
        self._about = replay_run(self._record, self._plan, self._claims, *given)

    def _check_end(self) -> None:
        claims, about, last = self._claims, self._about, self._record.predicate["step"]
        is_last_replayed = "spot" not in about or about["spot"]["spans"][-1][1] == last
        is_whole = about.get("replayed_steps") == last - origin(self._plan).step and claims["updates"].status == "holds"
        check = ShippedCheck(self._record, self._plan, self._options.model, claims)
        model = check.run(is_last_replayed, self._replayed or (), is_whole and not about["unseen"]["weights"])
        if (scores := self._scores) and not claims.any_fails:
            with unless_it_cannot(claims["held_out_scores"]):
                scores.check_model("after", model)
            scores.conclude()
            if claims["held_out_tasks"].is_open and scores.played:
                self._tasks.judge_server_tasks({name: scores.played[name] for name in SCORES if name in scores.played})
