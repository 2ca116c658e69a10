"""transformers' `generate` and vLLM as samplers. Both are reached through TRL, which gives them the current weights."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from transformers import set_seed

from vouchrl.train.models import is_sharded
from vouchrl.train.samplers.protocol import Request, Sample, Sampler
from vouchrl.train.trl.internals import patched


class TransformersSampler(Sampler):
    """Samples with `generate`. It uses the first request's seed alone, and returns no log-probabilities."""

    def __init__(self, trainer: Any, greedy: bool) -> None:
        self._trainer, self._greedy, self.is_collective = trainer, greedy, trainer.use_vllm or is_sharded(trainer.args)

    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        contexts, seeds, limits = zip(*requests, strict=True)
        set_seed(seeds[0] % 2**32)
        with self._limited_to(max(limits)), torch.no_grad():
            tokens, logprobs, _ = self._trainer._generate_single_turn(list(contexts), None, {}, 1)
        rows = zip(tokens, logprobs or [[]] * len(tokens), limits, strict=True)
        return [Sample(ids[:limit], as_floats(values[:limit])) for ids, values, limit in rows]

    def _limited_to(self, limit: int) -> Any:
        greedy = {"do_sample": False} if self._greedy else {}
        return patched(self._trainer.generation_config, max_new_tokens=limit, **greedy)


class VllmSampler(TransformersSampler):
    """Samples with vLLM, whose log-probabilities come from other kernels than the loss's, and may be truncated."""

    def _limited_to(self, limit: int) -> Any:
        greedy = {"temperature": 0.0} if self._greedy else {}
        return patched(self._trainer.vllm_generation, max_completion_length=limit, **greedy)


def as_floats(logprobs: Sequence[Any]) -> list[float]:
    """vLLM gives None for a token that it could not score."""
    return [math.nan if value is None else float(value) for value in logprobs]
