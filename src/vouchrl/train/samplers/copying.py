"""The general tier's samplers. They use the model's own layers and cache, and need nothing of its attention."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vouchrl.train.samplers.decoding import Decoding
from vouchrl.train.samplers.protocol import Ended, Request, Sample
from vouchrl.train.samplers.stepping import SteppingSampler

_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")


class CopyingSampler(SteppingSampler):
    """Prefills each distinct context once, padded on the left, and copies its cache for each of its samples."""

    _pads = True

    def __init__(self, model: Any, decoding: Decoding) -> None:
        super().__init__(model, decoding)
        self._takes = inspect.signature(type(model).forward).parameters
        self._keyword = next((name for name in _CACHE_KEYWORDS if name in self._takes), "past_key_values")
        self._cache: Any = None
        self._mask = self._positions = torch.empty(0)

    def _prefill(self, requests: Sequence[Request]) -> Tensor:
        distinct = {context: row for row, context in enumerate(dict.fromkeys(tuple(r.context) for r in requests))}
        width = max(map(len, distinct))
        ids = torch.tensor([context[:1] * (width - len(context)) + context for context in distinct])
        mask = (torch.arange(width) >= torch.tensor([[width - len(context)] for context in distinct])).long()
        self._cache, self._mask = None, mask.to(self._device)
        self._positions = (self._mask.cumsum(1) - 1).clamp(min=0)
        logits = self._forward(ids.to(self._device))
        return logits[self._keep([distinct[tuple(request.context)] for request in requests]).to(logits.device)]

    def _step(self, tokens: Tensor) -> Tensor:
        self._mask, self._positions = F.pad(self._mask, (0, 1), value=1), self._positions[:, -1:] + 1
        return self._forward(tokens[:, None].to(self._device))

    def _retire(self, leaving: list[bool], samples: list[Sample]) -> list[int]:
        if former := [slot for slot, is_leaving in enumerate(leaving) if not is_leaving]:
            self._keep(former)
        else:
            self._cache = None
        return former

    def _keep(self, slots: list[int]) -> Tensor:
        index = torch.tensor(slots).to(self._device)
        self._cache.reorder_cache(index)
        self._mask, self._positions = self._mask[index], self._positions[index]
        return index

    def _forward(self, ids: Tensor) -> Tensor:
        padding = {"attention_mask": self._mask, "position_ids": self._positions} if self._pads else {}
        optional = {**padding, "logits_to_keep": 1}
        inputs = {name: value for name, value in optional.items() if name in self._takes} | {self._keyword: self._cache}
        output = self._model(input_ids=ids, use_cache=True, **inputs)
        self._cache = next((part for part in output.values() if hasattr(part, "reorder_cache")), None)
        if self._cache is None:
            raise ValueError("the model returns no cache whose rows can be copied")
        logits: Tensor = output.logits[:, -1]
        return logits


class UnpaddedSampler(CopyingSampler):
    """For a model whose outputs change with padding. Contexts of one length are sampled together."""

    _pads = False

    def sample_each(self, requests: Sequence[Request], ended: Ended) -> None:
        for length in sorted({len(request.context) for request in requests}):
            rows = [row for row, request in enumerate(requests) if len(request.context) == length]

            def hand_over(samples: dict[int, Sample], rows: list[int] = rows) -> None:
                ended({rows[place]: sample for place, sample in samples.items()})

            super().sample_each([requests[row] for row in rows], hand_over)
