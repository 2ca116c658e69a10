"""transformers' `generate` as a sampler. It is reached through TRL, which gathers sharded weights for it."""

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
        self._trainer, self._greedy, self.is_collective = trainer, greedy, is_sharded(trainer.args)

    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        contexts, seeds, limits = zip(*requests, strict=True)
        set_seed(seeds[0] % 2**32)
        greedy = {"do_sample": False} if self._greedy else {}
        with patched(self._trainer.generation_config, max_new_tokens=max(limits), **greedy), torch.no_grad():
            tokens = self._trainer._generate_single_turn(list(contexts), None, {}, 1)[0]
        return [Sample(ids[:limit]) for ids, limit in zip(tokens, limits, strict=True)]
