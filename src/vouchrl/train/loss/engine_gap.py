"""Whether vLLM's log-probabilities are the trainer's. Its kernels and precision differ, so rounding is measured."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from vouchrl.core.errors import CheckFailed
from vouchrl.train.models import plain_logits
from vouchrl.train.rounding import MARGIN, narrowed_weights, other_rounding, same_random_state
from vouchrl.train.samplers.protocol import Sample

LEAST_TOLERANCE = 0.1
"""A mean difference that passes without a measurement."""
SHARDED_TOLERANCE = 0.35
"""One rank cannot make a pass over sharded weights by itself, so there nothing is measured."""
_MEASURED_TOKENS, _MOST_TRIALS = 64, 8

# vLLM's sampling parameters that leave a token's log-probability alone, and those whose effect a sampling mask gives.
_NEUTRAL = {"detokenize", "ignore_eos", "include_stop_str_in_output", "max_tokens", "seed", "stop", "stop_token_ids"}
_MASKED = {"allowed_token_ids", "bad_words", "min_p", "min_tokens", "structured_outputs", "top_k", "top_p"}


def has_loss_distribution(settings: Mapping[str, Any], has_masks: bool) -> bool:
    """Whether vLLM, under these GRPO settings, gives the log-probabilities that the loss computes."""
    used = {
        "min_p": settings["min_p"],
        "repetition_penalty": settings["repetition_penalty"] != 1,
        "structured_outputs": settings["vllm_structured_outputs_regex"],
        "top_k": (settings["top_k"] or 0) > 0,
        "top_p": settings["top_p"] < 1,
    }
    names = {name for name, is_used in used.items() if is_used} | (settings["generation_kwargs"] or {}).keys()
    return not names - _NEUTRAL - (_MASKED if has_masks else set())


def logprobs_within(model: Any, context: list[int], sample: Sample) -> Tensor:
    """The model's own log-probabilities of `sample`, each among the candidates that it was drawn from."""
    logits = plain_logits(model, context, sample.tokens).cpu()
    totals = [row[ids].logsumexp(0) for row, ids in zip(logits, sample.supports, strict=False)]
    return logits[range(len(logits)), sample.tokens] - (torch.stack(totals) if totals else logits.logsumexp(-1))


class EngineGap:
    def __init__(self, is_sharded: bool) -> None:
        self._can_measure, self._least = not is_sharded, SHARDED_TOLERANCE if is_sharded else LEAST_TOLERANCE
        # The mean differences that other rounding and the engine's narrower weights made, when last measured.
        self._rounding = self._narrowing = 0.0

    def _tolerance(self, tokens: int) -> float:
        """The mean of a few tokens varies more."""
        return (max(self._least, MARGIN * self._rounding) + self._narrowing) * (1 + 2 / math.sqrt(tokens))

    def check(self, gaps: Tensor, model: Any, compute: Callable[[], Tensor], where: str) -> float:
        """Returns the mean of `gaps`. `compute` gives the trainer's log-probabilities of the same tokens again."""
        if math.isnan(gap := float(gaps.nanmean())):
            raise CheckFailed(f"vLLM or the trainer has no finite log-probability for {where}")
        if gap > self._tolerance(len(gaps)) and self._can_measure:
            with same_random_state(model), torch.no_grad():
                own, trials = compute(), min(-(-_MEASURED_TOKENS // len(gaps)), _MOST_TRIALS)
                with narrowed_weights(model):
                    self._narrowing = float((compute() - own).abs().mean())
                with other_rounding(model, "bfloat16", every_layer=True):  # vLLM's coarsest, unless it is quantised
                    self._rounding = sum(float((compute() - own).abs().mean()) for _ in range(trials)) / trials
        if gap > (tolerance := self._tolerance(len(gaps))):
            raise CheckFailed(
                f"vLLM and the trainer disagree on the log-probabilities of {where}: the mean difference is {gap:.3g}, "
                f"and rounding explains {tolerance:.3g}; "
                "check that the engine takes new weights and is not quantised, since it may hold stale ones"
            )
        return gap
