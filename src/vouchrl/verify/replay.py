"""Judging a run by its steps computed again: consistent, forged, or too close to rounding to tell.

A span is replayed once. If that does not give its checkpoint bit for bit, it is replayed again with other rounding,
and the distance between the two replays is the measure of every tolerance.
"""

import logging
import random
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from vouchrl.core.errors import MALFORMED, described
from vouchrl.core.text import counted
from vouchrl.evidence.claims import Claims
from vouchrl.evidence.record import Record, read_record
from vouchrl.runs import layout
from vouchrl.runs.checkpoints import as_sealed
from vouchrl.runs.events import read_events
from vouchrl.runs.ledger import steps_between
from vouchrl.runs.plans import Plan, has_own_rollout, origin, overridden
from vouchrl.train.compat import loss_may_differ, why_no_correction
from vouchrl.train.digests import trained_digest
from vouchrl.train.plans import unknown_to_replay
from vouchrl.train.rounding import MARGIN, other_rounding
from vouchrl.verify.draws import LOOSEST
from vouchrl.verify.span_faults import Comparison, SpanFault
from vouchrl.verify.spans import Span, chances, independent, spans_of
from vouchrl.verify.states import WEIGHTS, distance, gaps
from vouchrl.verify.stepper import Measured, Stepper

_UNSEEN = (
    0.02  # of the distance that a span moves the weights: a larger gap is no agreement, even if rounding allows it
)
_TWINS = 2
_STEPS_PER_STOCK_SAMPLE = 64

log = logging.getLogger(__name__)


def replay_run(
    record: Record,
    plan: Plan,
    claims: Claims,
    most: int | None,
    spot: int | None,
    base: str | None,
    digests: set[str] | None,
) -> dict[str, Any]:
    """Replay the first `most` steps, or `spot` spans, or all. Returns further keys for `verify`'s JSON.

    If `digests` is a set, it gets the digest of the weights after each step.
    """
    run, first, last = record.path.parent, origin(plan).step, record.predicate["step"]
    reason = plan["against_replay"] or unknown_to_replay(plan["grpo"])
    reason = reason or why_no_correction(plan["grpo"])
    reason = reason or (None if (run / layout.START).is_dir() else "no starting weights were saved")
    reason = reason or ("the ledger has no steps" if last == first else None)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            stepper = None if reason else Stepper(run, plan, base, scratch)
        except Exception as error:  # a model that is absent or unknown shows as whatever its loader raises
            stepper, reason = None, f"{described(error)}; --model can name the base model"
        if stepper is None:
            claims["updates"].cannot(str(reason))
            if claims["samples"].is_made:
                claims["samples"].cannot(str(reason))
            return {}
        chains, about = [spans_of(run, plan, min(first + (most or last), last))], dict[str, Any]()
        if spot is not None:
            every = independent(run, plan, chains[0])
            chains = sorted(random.SystemRandom().sample(every, min(spot, len(every))))
            drawn = [[chain[0].first, chain[-1].last] for chain in chains]
            about["spot"] = {"spans": drawn, "of": len(every), "chances": chances(len(drawn), len(every))}
        judge = _Judge(record, plan, stepper, claims, Path(scratch), digests)
        try:
            if all(map(judge.replay, chains)):
                judge.conclude(chains[-1][-1].last == last or spot is not None, about.get("spot"))
        except (*MALFORMED, RuntimeError, OSError) as error:
            claims["updates"].cannot(f"step {judge.at} cannot be computed ({described(error)})")
        unseen = {"precision": stepper.precision, "weights": judge.unseen, "samples": judge.sample_tolerance}
        return about | {"replayed_steps": judge.replayed, "unseen": unseen}


def _may_be_raw(grpo: dict[str, Any]) -> bool:
    return bool(grpo["use_vllm"] and grpo["vllm_mode"] == "server" and grpo["temperature"] != 1)


class _Judge:
    def __init__(
        self, record: Record, plan: Plan, stepper: Stepper, claims: Claims, scratch: Path, digests: set[str] | None
    ) -> None:
        self._digests = digests
        self._run, self._record, self._plan, self._scratch = record.path.parent, record, plan, scratch
        self._stepper, self._state, self._claims = stepper, stepper.state, claims
        self._checkpoints = set(layout.checkpoint_steps(self._run))
        self.at, self.replayed, self.unseen, self.sample_tolerance = origin(plan).step + 1, 0, 0.0, 0.0
        self._compared = self._tokens = self._exact_tokens = 0

    def replay(self, chain: list[Span]) -> bool:
        """Returns whether the run can still be honest."""
        if (before := chain[0].first - 1) > (first := origin(self._plan).step):
            self._stepper.sampled = {}
            if not self._load(before, chain[0]):
                return False
        elif trained_digest(self._stepper.trainer.model) != self._plan["model"]["start_sha256"]:
            self._claims["start"].problem("the starting weights are not those that the plan names", 1)
            return False
        elif first:
            self._state.load(self._run / layout.ADOPTED)
        return all(map(self._agrees, chain))

    def _load(self, step: int, span: Span) -> bool:
        checkpoint = self._run / layout.checkpoint_name(step)
        with as_sealed(checkpoint) as sealed:
            is_whole = self._state.load(sealed)
        expected = read_record(checkpoint / layout.SEAL).predicate["weights_sha256"]
        if not is_whole or trained_digest(self._stepper.trainer.model) != expected:
            fault = f"the weights of {checkpoint.name} are not those that its seal names"
            self._claims["model"].problem(fault, span.first, span)
        # An adopted optimiser may have skipped steps, so only its count since then is known.
        elif not all(step - origin(self._plan).step <= count <= step for count in self._state.counted_steps()):
            fault = f"the optimiser of {checkpoint.name} has not counted {step} steps"
            self._claims["updates"].problem(fault, span.first, span)
        return not self._claims.any_fails

    def _steps(self, span: Span, is_twin: bool) -> list[Measured]:
        luck, measured = random.SystemRandom(), []
        for step in steps_between(self._run, origin(self._plan), *span):
            self.at, is_due = step.number, not self._stepper.stock_gaps or not luck.randrange(_STEPS_PER_STOCK_SAMPLE)
            measured.append(self._stepper.step(step, is_twin, against_stock=is_due and not is_twin))
            log.info("%s step %d of %d", "measured rounding at" if is_twin else "replayed", step.number, span.last)
            if not is_twin and self._digests is not None:
                self._digests.add(trained_digest(self._stepper.trainer.model))
            is_unseeded = has_own_rollout(self._plan) or not step.own_sampler(self._plan)
            if not is_twin and step.episodes and is_unseeded and self._claims["samples"].is_made:
                self._claims["samples"].cannot(
                    f"step {step.number} was not sampled from its episodes' seeds by our sampler, so its tokens may "
                    "have been picked or written in; their rewards and updates are checked all the same"
                )
        return measured

    def _agrees(self, span: Span) -> bool:
        state, stepper = self._state, self._stepper
        start, sampled = state.save(self._scratch / "start.pt"), dict(stepper.sampled)
        steps = self._steps(span, is_twin=False)
        self.replayed += len(steps)
        end, carried, sealed = state.save(self._scratch / "end.pt"), stepper.sampled, None
        if (is_sealed := span.last in self._checkpoints) and not self._load(span.last, span):
            return False
        found, moved = gaps(state.now(), end) if is_sealed else {}, distance(start[WEIGHTS], end[WEIGHTS])
        comparison = Comparison(span, steps, found, moved, stepper.draws.tolerance)
        for _ in range(0 if comparison.is_exact else _TWINS):
            if not comparison.faults():
                break
            sealed = sealed or state.save(self._scratch / "sealed.pt")
            state.restore(start)
            stepper.sampled = dict(sampled)
            with other_rounding(stepper.trainer.model, stepper.precision):
                twin = self._steps(span, is_twin=True)
            comparison.add_twin(gaps(state.now(), end), twin)
        if sealed is not None:
            state.restore(sealed)
        stepper.sampled = carried
        for fault in comparison.faults():
            self._report(fault)
        self._count(comparison)
        return not self._claims.any_fails and not self._claims["updates"].undecided

    def _report(self, fault: SpanFault) -> None:
        claim = self._claims[fault.claim]
        moves = (event.get("changes", {}).get("package.trl", []) for event in read_events(self._run))
        used = [self._plan["recorded"]["package.trl"], *(one for move in moves for one in move)]
        if fault.claim == "updates" and (
            other := next((v for v in used if loss_may_differ(v, self._plan["grpo"])), None)
        ):
            claim.cannot(f"{fault.text}; the run used trl {other}, and this is {version('trl')}")
        elif fault.claim == "samples" and (code := overridden(self._plan, "samples")):
            claim.cannot(f"{code} made the samples; at {fault.text}")
        elif fault.claim == "samples" and _may_be_raw(self._plan["grpo"]):
            self._claims["updates"].cannot(f"{fault.text}; a server may also report them before the temperature")
        else:
            claim.problem(fault.text, fault.step, fault.span)

    def _count(self, comparison: Comparison) -> None:
        for step in comparison.steps:
            if step.fit:
                self._tokens += step.fit.tokens
                self._exact_tokens += step.fit.exact_tokens
                # What rounding might do matters only if some token is that far off.
                allowed, found = comparison.token_tolerance(step), float(step.fit.errors.max())
                is_close = allowed > LOOSEST >= MARGIN * found
                self.sample_tolerance = max(self.sample_tolerance, found if is_close else allowed)
        if comparison.gaps:
            self._compared, self.unseen = self._compared + 1, max(self.unseen, comparison.unseen)
        else:
            text = f"any weights after step {comparison.span.first - 1}: no later checkpoint was reached"
            self._claims["updates"].not_checked.append(text)

    def conclude(self, is_whole: bool, spot: dict[str, Any] | None) -> None:
        updates, samples, precision = self._claims["updates"], self._claims["samples"], self._stepper.precision
        is_whole &= self._record.predicate["step"] in self._checkpoints
        drawn = f"in {len(spot['spans'])} of {spot['of']} spans, drawn at random, " if spot else ""
        if self.unseen > _UNSEEN:
            where = f"a checkpoint differs by {self.unseen:.1%} from what its steps lead to"
            updates.cannot(f"{where}, which rounding in {precision} may explain")
        if wrong := [gap for gap, allowed in self._stepper.stock_gaps if not gap <= allowed]:
            updates.cannot(f"our gradient is {wrong[0]:.1e} from stock TRL's on a sample of the episodes")
        (updates.holds if is_whole else updates.holds_in_part)(drawn + self._agreement())
        if spot and len(spot["spans"]) < spot["of"]:
            odds = ", ".join(f"{one['caught']:.0%} if {one['forged']}" for one in spot["chances"])
            updates.not_checked.append(f"the other spans: the chance of catching a forgery is {odds} are forged")
        if not self._stepper.follows_schedule:
            self._claims["settings"].cannot("the learning rate follows evaluation scores, which are not in the ledger")
        if self.sample_tolerance > LOOSEST:
            samples.cannot(f"rounding in {precision} is too large to tell drawn tokens from picked ones")
        elif self._tokens and not samples.is_blocked:
            (samples.holds if is_whole else samples.holds_in_part)(
                f"{drawn}{self._exact_tokens} of {self._tokens} tokens are exactly those that their seeds draw; no "
                f"token or log-probability is further off than rounding allows, {self.sample_tolerance:.1e} in log-odds"
            )

    def _agreement(self) -> str:
        how, gaps = (
            f"replaying {counted(self.replayed, 'step')} gives the ledger's gradient norms",
            self._stepper.stock_gaps,
        )
        if self._compared and not self.unseen:
            how += f", and {counted(self._compared, 'checkpoint')} bit for bit, so no change has gone unseen"
        elif self._compared:
            how += f", and {counted(self._compared, 'checkpoint')} to within rounding in {self._stepper.precision}"
            how += f"; a relative change of {self.unseen:.1e} could have gone unseen"
        return how + (f"; a sample's gradient is within {max(gaps)[0]:.1e} of stock TRL's" if gaps else "")
