"""Comparing one replayed span with the run, under tolerances that its twins have measured.

A twin is the same span replayed with other rounding. Until one has been added, only exact agreement passes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from vouchrl.runs.layout import checkpoint_name
from vouchrl.train.rounding import MARGIN
from vouchrl.verify.spans import Span
from vouchrl.verify.states import WEIGHTS, Gaps
from vouchrl.verify.stepper import Measured

_LAST_DIGIT = 2.0**-24
_ORDER_OF_A_SUM = 1e-5  # of a gradient's norm


@dataclass(frozen=True)
class SpanFault:
    claim: str
    text: str
    step: int
    span: tuple[int, int]


@dataclass
class Comparison:
    span: Span
    steps: list[Measured]
    gaps: Gaps
    """From the checkpoint at the span's end to the replay. It is empty if there is no such checkpoint."""
    moved: float
    """The distance that the replay has moved the weights."""
    token_rounding: float
    """What rounding allows a token at the same weights."""
    _of_state: dict[str, float] = field(default_factory=dict)
    _of_gradients: dict[int, float] = field(default_factory=dict)
    _of_logprobs: dict[int, float] = field(default_factory=dict)

    @property
    def is_exact(self) -> bool:
        """Then nothing has drifted, and a twin could excuse nothing."""
        return bool(self.gaps) and not any(gap for gap, _ in self.gaps.values()) and not any(self._norm_faults())

    @property
    def unseen(self) -> float:
        """The largest gap, as a share of the span's movement or of the state that the next span will start from."""
        sizes = {name: self.moved if name == WEIGHTS else size for name, (_, size) in self.gaps.items()}
        return max(
            (gap / sizes[name] if sizes[name] else 1.0 for name, (gap, _) in self.gaps.items() if gap), default=0
        )

    def add_twin(self, gaps: Gaps, twin: list[Measured]) -> None:
        """`gaps` are from the twin's end to the replay's."""
        for name, (gap, size) in gaps.items():
            self._of_state[name] = max(self._of_state.get(name, 0), gap + _LAST_DIGIT * size)
        drift = 0.0
        for one, other in zip(self.steps, twin, strict=True):
            share = float((one.sketch - other.sketch).norm() / one.sketch.norm().clamp(min=1e-30))
            share = max(share, abs(one.norm - other.norm) / (one.norm or math.inf))
            self._of_gradients[one.number] = max(self._of_gradients.get(one.number, 0), share)
            if one.fit and other.fit:
                drift = max(drift, float((one.fit.witnesses - other.fit.witnesses).nan_to_num(0, 0, 0).abs().max()))
            self._of_logprobs[one.number] = max(self._of_logprobs.get(one.number, 0), drift)

    def token_tolerance(self, step: Measured) -> float:
        return self.token_rounding + MARGIN * self._of_logprobs.get(step.number, 0)

    def faults(self) -> list[SpanFault]:
        """The first fault under each claim."""
        if wrong := next((step for step in self.steps if step.rate_fault), None):
            return [
                SpanFault("settings", f"step {wrong.number}: {wrong.rate_fault}", wrong.number, (wrong.number,) * 2)
            ]
        update = next(self._norm_faults(), None) or next(self._state_faults(), None)
        return [fault for fault in (update, next(self._sample_faults(update is not None), None)) if fault]

    def _norm_faults(self) -> Iterator[SpanFault]:
        for step in self.steps:
            allowed = (MARGIN * self._of_gradients.get(step.number, 0) + _ORDER_OF_A_SUM) * step.norm + 1e-12
            if step.recorded_norm is None and not math.isfinite(step.norm):
                continue
            if step.recorded_norm is None or not abs(step.recorded_norm - step.norm) <= allowed:
                text = f"its gradient norm is {step.recorded_norm}, but its episodes give {step.norm:.6g}"
                yield SpanFault("updates", f"step {step.number}: {text}", step.number, (self.span.first, step.number))

    def _state_faults(self) -> Iterator[SpanFault]:
        where, steps = checkpoint_name(self.span.last), f"steps {self.span.first} to {self.span.last}"
        for name, (gap, _) in self.gaps.items():
            if gap <= MARGIN * self._of_state.get(name, 0):
                continue
            text = f"in {where}, the {name} does not follow from {steps}"
            if name == WEIGHTS:
                size = f" by {gap / self.moved:.2g} of their movement" if self.moved else ""
                text = f"the weights of {where} differ{size} from those that {steps} lead to"
            yield SpanFault("updates", text, self.span.first, self.span)

    def _sample_faults(self, has_other_weights: bool) -> Iterator[SpanFault]:
        for step in self.steps:
            text, fit, allowed = step.sampling_fault, step.fit, self.token_tolerance(step)
            if fit and has_other_weights and step.number > self.span.first and fit.gaps.median() > allowed:
                return  # the run's own weights had gone another way by now, which the fault of its updates says
            if fit and fit.distances.max() > allowed:
                text = f"episode {fit.names[int(fit.distances.argmax())]} has a token that its seed does not draw"
                text += f"; {fit.exact_tokens} of the step's {fit.tokens} tokens match"
            elif fit and fit.gaps.max() > allowed:
                text = f"episode {fit.names[int(fit.gaps.argmax())]} has log-probabilities that are not the model's"
            if text:
                yield SpanFault("samples", f"step {step.number}: {text}", step.number, (step.number,) * 2)
