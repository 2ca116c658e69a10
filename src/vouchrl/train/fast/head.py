"""Log-probabilities from a frozen head on the CPU, with the gradient computed in the same pass over the logits.

TRL's fused head computes the logits a second time for the backward pass, and makes some twenty passes over them.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LOGITS = 2**24  # at a time
_FEWEST_ROWS = 128
_LOWEST = -64.0  # below this, an exponential adds nothing in float32, and may be a slow subnormal number


def frozen_head(
    hidden: Tensor, weight: Tensor, targets: Tensor, scale: float, plain_entropy: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability and the entropy, for the logits `scale * hidden @ weight.T`.

    Few losses need the entropy's gradient, so that is left to `plain_entropy`.
    """
    return _Head.apply(hidden, weight, targets, scale, plain_entropy)  # type: ignore[no-untyped-call, no-any-return]


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, targets: Tensor, scale: float, plain_entropy: Any
    ) -> tuple[Tensor, Tensor]:
        count = -(-len(hidden) // max(_LOGITS // len(weight), _FEWEST_ROWS))
        pairs = zip((hidden * scale).tensor_split(count), targets.tensor_split(count), strict=True)
        parts = [_some_rows(rows, weight, own[:, None], context.needs_input_grad[0]) for rows, own in pairs]
        logps, entropies, slopes = map(torch.cat, zip(*parts, strict=True))
        context.set_materialize_grads(False)
        context.save_for_backward(hidden, slopes * scale)
        context.plain_entropy = plain_entropy
        return logps, entropies

    @staticmethod
    def backward(context: Any, of_logps: Tensor | None, of_entropies: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, slopes = context.saved_tensors
        gradient = torch.zeros_like(hidden) if of_logps is None else slopes * of_logps[:, None]
        if of_entropies is not None:
            with torch.enable_grad():
                again = hidden.detach().requires_grad_()
                gradient += torch.autograd.grad(context.plain_entropy(again), again, of_entropies)[0]
        return gradient, None, None, None, None


def _some_rows(rows: Tensor, weight: Tensor, targets: Tensor, with_slopes: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The target is kept out of the sums, so that a probability near 1 keeps its loss and its gradient."""
    logits = rows @ weight.T
    own = logits.sub_(logits.amax(1, keepdim=True)).gather(1, targets)
    weights = logits.clamp_(min=_LOWEST).exp().scatter_(1, targets, 0)
    others = weights.sum(1, keepdim=True)
    total = others + own.exp()
    entropies = total.log() - (logits.mul_(weights).sum(1, keepdim=True) + own * own.exp()) / total
    slopes = (others * weight[targets[:, 0]] - weights @ weight) / total if with_slopes else rows[:0]
    return -F.softplus(others.log() - own)[:, 0], entropies[:, 0], slopes
