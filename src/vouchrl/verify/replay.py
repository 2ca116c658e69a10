"""Judging a run by its steps computed again: consistent, forged, or too close to rounding to tell."""

import itertools
import logging
import math
import statistics
import tempfile
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from vouchrl.core.errors import described
from vouchrl.evidence.findings import Findings
from vouchrl.evidence.record import Record, read_record
from vouchrl.runs import layout
from vouchrl.runs.checkpoints import as_sealed
from vouchrl.runs.events import read_events
from vouchrl.runs.ledger import Step, read_steps
from vouchrl.runs.plans import Plan, origin, read_plan
from vouchrl.train.compat import minor
from vouchrl.train.digests import trained_digest
from vouchrl.train.loss.checks import FULL_PRECISION_TOLERANCE, LOW_PRECISION_TOLERANCE
from vouchrl.train.plans import unknown_to_replay
from vouchrl.verify.stepper import Measured, Stepper

_MARGIN = 5.0  # how many times the measured rounding a difference must be, to count as forgery
_VISIBLE = 0.25  # of a typical update: a missing one cannot hide in a smaller difference
_NEGLIGIBLE = 0.05  # of a typical update: allowed on top of the measured rounding

log = logging.getLogger(__name__)


@dataclass
class _Span:
    """The steps since the last weights that were loaded from the run."""

    first: int
    updates: list[float] = field(default_factory=list)
    is_exact: bool = True
    """Whether each step so far gave the recorded gradient norm to its last digits, so that nothing has drifted."""

    @property
    def update(self) -> float:
        return statistics.median([update for update in self.updates if update] or [0.0])


def replay_run(record: Record, findings: Findings, most: int | None, base: str | None) -> int:
    """Replay the first `most` steps, or all. Returns how many were replayed."""
    run = record.path.parent
    plan = read_plan(run)
    reason = plan["against_replay"] or unknown_to_replay(plan["grpo"])
    reason = reason or (None if (run / layout.START).is_dir() else "no starting weights were saved")
    if reason or record.predicate["step"] == origin(plan).step:
        findings.undecided.append(f"replay: {reason or 'the ledger has no steps'}")
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        try:
            stepper = Stepper(run, plan, base, scratch)
        except Exception as error:  # a model that is absent or unknown shows as whatever its loader raises
            findings.undecided.append(f"replay: {described(error)}; --model can name the base model")
            return 0
        judge = _Judge(record, plan, stepper, findings)
        try:
            judge.replay(most)
        except (LookupError, ValueError, TypeError, RuntimeError) as error:
            findings.undecided.append(
                f"replay: step {origin(plan).step + judge.replayed + 1} cannot be computed ({described(error)})"
            )
        return judge.replayed


class _Judge:
    def __init__(self, record: Record, plan: Plan, stepper: Stepper, findings: Findings) -> None:
        self._run, self._record, self._plan = record.path.parent, record, plan
        self._stepper, self._findings = stepper, findings
        self._is_precise: bool = plan["model"]["full_precision"]
        self._span = _Span(origin(plan).step + 1)
        self._doubts: list[str] = []
        self.replayed = 0
        self._all_have_logprobs = True

    def replay(self, most: int | None) -> None:
        findings, checkpoints, compared = self._findings, set(layout.checkpoint_steps(self._run)), 0
        if trained_digest(self._stepper.own.model) != self._plan["model"]["start_sha256"]:
            findings.problem("the starting weights are not those that the plan names", 1)
            return
        if self._plan.get("adopted"):
            self._stepper.begin_from(self._run / layout.ADOPTED)
        for step in itertools.islice(read_steps(self._run, origin(self._plan)), most):
            drifted = not self._span.is_exact and (
                not self._is_precise or self._stepper.rounding() > _VISIBLE * self._span.update
            )
            measured = self._stepper.step(step)
            self.replayed += 1
            self._all_have_logprobs &= step.own_sampler(self._plan)
            log.info("replayed step %d of %d", step.number, self._record.predicate["step"])
            if (fault := self._step_fault(step, measured)) and not drifted:
                self._fail(f"step {step.number}: {fault}", step.number, (self._span.first, step.number))
                return
            if fault:
                self._doubts.append(
                    f"step {step.number}: {fault}, which rounding since step {self._span.first} may explain"
                )
            self._span.updates.append(measured.update_norm)
            self._span.is_exact &= math.isclose(measured.own_norm, step.line["grad_norm"] or 0, rel_tol=2e-6)
            if step.number in checkpoints:
                if not self._agrees_with(step.number):
                    return
                compared += 1
        self._conclude(compared)

    def _fail(self, fault: str, step: int, span: tuple[int, int]) -> None:
        """TRL's loss changes between versions, so a difference shows forgery only on the run's own minor version."""
        moves = [event.get("changes", {}).get("package.trl", []) for event in read_events(self._run)]
        used = [self._plan["recorded"]["package.trl"], *itertools.chain(*moves)]
        if others := [then for then in used if minor(then) != minor(version("trl"))]:
            self._findings.undecided.append(
                f"replay: {fault}; the run used trl {others[0]}, and this is {version('trl')}"
            )
        else:
            self._findings.problem(fault, step, span)

    def _conclude(self, compared: int) -> None:
        findings, last = self._findings, self._record.predicate["step"]
        if self._doubts:
            findings.undecided.append(f"replay: {self._doubts[0]}")
        else:
            what = "log-probabilities and gradient norms" if self._all_have_logprobs else "gradient norms"
            findings.checked.append(f"the {what} of {self.replayed} steps are consistent with stock TRL's loss")
            findings.checked += [f"the weights of {compared} checkpoints follow from those steps"] if compared else []
        if self._span.first <= last:
            findings.not_checked.append(
                f"any weights after step {self._span.first - 1}: no later checkpoint was reached"
            )

    def _step_fault(self, step: Step, measured: Measured) -> str | None:
        gaps, recorded = measured.logprob_gaps, step.line["grad_norm"]
        gap = 0.0 if not len(gaps) else float(gaps.max() if self._is_precise else gaps.mean())
        if not gap <= (FULL_PRECISION_TOLERANCE if self._is_precise else LOW_PRECISION_TOLERANCE):
            return f"the ledger's log-probabilities differ from the model's by {gap:.3g}"
        if not math.isclose(measured.learning_rate, step.line["learning_rate"], rel_tol=1e-6):
            return f"its learning rate is {step.line['learning_rate']}, but the schedule gives {measured.learning_rate}"
        if recorded is None:
            self._doubts.append(f"step {step.number} recorded no finite gradient norm")
            return None
        share = 2e-3 if self._is_precise else 0.25
        if not abs(recorded - measured.stock_norm) <= share * recorded + _MARGIN * measured.gradient_gap + 1e-6:
            return f"its gradient norm is {recorded:.6g}, but its episodes give {measured.stock_norm:.6g}"
        if measured.gradient_gap > 2 * share * measured.stock_norm + 1e-5:
            self._doubts.append(f"at step {step.number} rounding is as large as the gradient")
        return None

    def _agrees_with(self, step: int) -> bool:
        span, checkpoint = self._span, self._run / layout.checkpoint_name(step)
        rounding = self._stepper.rounding()
        with as_sealed(checkpoint) as sealed:
            gap, moments_gap = self._stepper.load_and_compare(sealed)
        self._span = _Span(step + 1)
        where = f"the weights of {checkpoint.name}"
        size = f"{gap / span.update:.2g} typical updates" if span.update else f"{gap:.2g}"
        if trained_digest(self._stepper.own.model) != _sealed_weights(checkpoint):
            self._findings.problem(f"{where} are not those that its seal names", span.first, (span.first, step))
            return False
        if not (self._is_precise or span.is_exact) and gap > _VISIBLE * span.update:
            # In low precision one flipped rounding grows with each step, further than the shadow need have gone.
            self._doubts.append(f"{where} are {size} away, which this precision cannot tell from rounding")
            return True
        if not gap <= _MARGIN * rounding + _NEGLIGIBLE * span.update:
            fault = f"{where} are {size} away from where steps {span.first} to {step} lead"
        elif not moments_gap <= 0.25 and (self._is_precise or span.is_exact):
            fault = f"the optimiser state of {checkpoint.name} does not follow from steps {span.first} to {step}"
        else:
            if gap > _VISIBLE * span.update:
                self._doubts.append(f"{where} are {size} away, which this precision cannot tell from rounding")
            return True
        self._fail(fault, span.first, (span.first, step))
        return False


def _sealed_weights(checkpoint: Path) -> str:
    return str(read_record(checkpoint / layout.SEAL).predicate["weights_sha256"])
