"""The tree tier's sampler. It prefills each distinct prefix once, and keeps it between turns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vouchrl.train.fast.attention import Attention, model_inputs
from vouchrl.train.fast.linear import is_packed
from vouchrl.train.fast.reuse import keeping
from vouchrl.train.fast.shapes import rows_above
from vouchrl.train.rounding import coarsest_format
from vouchrl.train.samplers.cache import Cache
from vouchrl.train.samplers.decoding import Decoding
from vouchrl.train.samplers.prefill import Prefill
from vouchrl.train.samplers.protocol import Request, Sample
from vouchrl.train.samplers.stepping import SteppingSampler


class PrefixSampler(SteppingSampler):
    """For a model whose tokens meet only in attention layers, on which `attention.install` has been called."""

    def __init__(self, model: Any, decoding: Decoding) -> None:
        super().__init__(model, decoding)
        # Attending in two parts takes more kernels, and keeps its scores in the model's own precision.
        is_on_cpu = all(weight.is_cpu for weight in model.parameters())
        self._cache, self._last_position = Cache(self._device, is_on_cpu and coarsest_format(model) == "float32"), 0

    def _slots_for(self, samples: int) -> int:
        return samples if self._device.type == "cpu" else rows_above(samples)

    def _prefill(self, requests: Sequence[Request]) -> Tensor:
        contexts, _, limits = zip(*requests, strict=True)
        self._last_position = max(len(context) + limit for context, _, limit in requests) - 1
        prefill = Prefill(self._cache, contexts, max(limits) - 1, any(map(is_packed, self._forwards.values())))
        tips, own = (torch.from_numpy(index).to(self._device) for index in (prefill.tips, prefill.tip_of_context))
        with keeping(prefill.whole_tree):
            logits = self._forward(prefill.tokens, prefill.positions, prefill, tips)
        return logits[own.to(logits.device)]

    def _step(self, tokens: Tensor) -> Tensor:
        # A finished sample may stay to fill the batch, and must not run past the model's last position.
        return self._forward(tokens, self._cache.advance().clamp(max=self._last_position), self._cache, keep=0)

    def _retire(self, leaving: list[bool], samples: list[Sample]) -> list[int]:
        for held, sample, is_leaving in zip(self._cache.tokens, samples, leaving, strict=False):
            held += sample.tokens[:-1] if is_leaving else []
        return self._cache.retire(leaving)

    def _forward(self, tokens: Any, positions: Any, attention: Attention, keep: Tensor | int) -> Tensor:
        inputs = model_inputs(tokens, positions, attention, self._device)
        logits: Tensor = self._model(**inputs, logits_to_keep=keep).logits
        return logits[0]
