"""Holding each fast path to the plain one, on any tokens. Each function returns why the two differ, or None."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vouchrl.core.errors import described
from vouchrl.train.loss.packed import packed_logps
from vouchrl.train.models import bare, evaluating, plain_logits
from vouchrl.train.rounding import MARGIN, SAME_GRADIENT, coarsest_format, other_rounding, same_random_state
from vouchrl.train.samplers.decoding import Decoding
from vouchrl.train.samplers.protocol import Request, Sampler

SamplerKind = Callable[[Any, Decoding], Sampler]

# Mean differences between log-probabilities that pass unmeasured. Recurrent layers decode by another algorithm than
# the one that they train with, so a sampler is allowed more.
_SAME_LOSS, _SAME_SAMPLER = 1e-5, 2e-4
_MOST_WEIGHTS = 2**24  # whose gradients are compared


class Rows(NamedTuple):
    """TRL's padded [rows, prompt + completion] tokens, and the [rows, completion] places that are scored."""

    ids: Tensor
    mask: Tensor
    wanted: Tensor

    def select(self, rows: Any) -> "Rows":
        return Rows(*(part[rows] for part in self))


def plain_loss_logps(model: nn.Module, rows: Rows) -> Tensor:
    """The log-probabilities at the wanted places, by the pass that TRL's loss makes."""
    width = rows.wanted.shape[1]
    labels = rows.ids.masked_fill(rows.mask == 0, -100)
    labels[:, :-width].fill_(-100)
    output = model(input_ids=rows.ids, attention_mask=rows.mask, labels=labels, fused_lm_head=True)
    logps: Tensor = output.log_probs[:, -width:]
    return logps[rows.wanted.to(logps.device)]


def plain_logprobs(model: Any, context: list[int], tokens: list[int], temperature: float = 1.0) -> Tensor:
    """The log-probabilities of `tokens` after `context`, from the model's own logits for that sequence alone."""
    logprobs = (plain_logits(model, context, tokens) / temperature).log_softmax(-1)
    return logprobs.gather(-1, torch.tensor(tokens).to(logprobs.device)[:, None])[:, 0]


def checked(check: Callable[..., str | None]) -> Callable[..., str | None]:
    """Run a check of a model so that it leaves no trace, and give any error as its reason."""

    @functools.wraps(check)
    def run(model: Any, *args: Any) -> str | None:
        weights = [(weight, weight.data) for weight in model.parameters()]
        with same_random_state(model), evaluating(model), torch.no_grad():
            try:
                return check(model, *args)
            except Exception as error:  # a model or a kernel that does not fit may raise anything
                return f"it raises {described(error)}"
            finally:
                for weight, data in weights:  # a quantised layer casts its bias in its first pass
                    if weight.dtype != data.dtype:
                        weight.data = data

    return run


def mean_gap(model: Any, found: Tensor, plain: Callable[[], Tensor], least: float = _SAME_LOSS) -> str | None:
    expected = plain().float()
    if (gap := float((found.to(expected.device) - expected).abs().mean())) <= least:
        return None
    with other_rounding(model, coarsest_format(model)):
        allowed = max(MARGIN * float((plain() - expected).abs().mean()), least)
    return None if gap <= allowed else f"its log-probabilities are {gap:.2g} from the plain path's, over {allowed:.2g}"


@checked
def sampler_gap(model: Any, kind: SamplerKind, requests: Sequence[Request]) -> str | None:
    model = bare(model)
    pairs = list(zip(requests, kind(model, Decoding(frozenset())).sample(requests), strict=True))
    found = torch.tensor([value for _, sample in pairs for value in sample.logprobs])

    def plain() -> Tensor:
        return torch.cat([plain_logprobs(model, request.context, sample.tokens) for request, sample in pairs])

    return mean_gap(model, found, plain, _SAME_SAMPLER)


def _packed(model: Any, rows: Rows) -> Tensor:
    logps = packed_logps(model, bare(model).base_model, *rows)[0]
    return logps[rows.wanted.to(logps.device)]


@checked
def packing_gap(model: Any, rows: Rows) -> str | None:
    return mean_gap(model, _packed(model, rows), lambda: plain_loss_logps(model, rows))


@checked
def skipping_gap(model: Any, rows: Rows) -> str | None:
    """Whether a row's log-probabilities depend on the other rows."""
    alone = plain_loss_logps(model, rows.select(slice(1)))
    return mean_gap(model, alone, lambda: plain_loss_logps(model, rows)[: len(alone)])


@checked
def packed_gradient_gap(model: Any, rows: Rows) -> str | None:
    """Compare the gradients of the first trained weights, which the backward pass reaches through every layer."""
    weights, room = [], _MOST_WEIGHTS
    for weight in bare(model).get_decoder().parameters():  # text does not reach a vision tower
        if weight.requires_grad and weight.numel() <= room:
            weights.append(weight)
            room -= weight.numel()
    if not weights:
        return None

    def gradient(logps: Callable[[Any, Rows], Tensor]) -> Tensor:
        with torch.enable_grad():
            parts = torch.autograd.grad(logps(model, rows).sum(), weights, materialize_grads=True)
        return torch.cat([part.float().flatten().cpu() for part in parts])

    expected = gradient(plain_loss_logps)
    gap, allowed = float((gradient(_packed) - expected).norm()), SAME_GRADIENT * (size := float(expected.norm()))
    if not gap <= allowed:
        with other_rounding(model, coarsest_format(model)):
            allowed += MARGIN * float((gradient(plain_loss_logps) - expected).norm())
    return None if gap <= allowed else f"its gradient is {gap / (size or 1):.2g} from the plain path's"
