"""Sampling that prefills each distinct prefix once, keeps it between turns, and drops finished samples."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vouchrl.train.fast.attention import Attention, model_inputs
from vouchrl.train.fast.linear import sampling_forwards, using
from vouchrl.train.samplers.cache import Cache, Prefill
from vouchrl.train.samplers.decoding import Decoding
from vouchrl.train.samplers.protocol import Request, Sample, Sampler


class PrefixSampler(Sampler):
    """Samples from `model` with dropout off."""

    is_exact = True

    def __init__(self, model: Any, decoding: Decoding) -> None:
        self._model, self._decoding = model, decoding
        self._device = model.get_input_embeddings().weight.device
        self._cache = Cache()
        self._training = [module for module in model.modules() if module.training]
        self._forwards = sampling_forwards(model)

    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        with self._without_dropout(), using(self._forwards), torch.inference_mode():
            return self._sample(*zip(*requests, strict=True))

    @contextmanager
    def _without_dropout(self) -> Iterator[None]:
        for module in self._training:
            vars(module)["training"] = False
        try:
            yield
        finally:
            for module in self._training:
                vars(module)["training"] = True

    def _sample(self, contexts: Sequence[list[int]], seeds: Sequence[int], limits: Sequence[int]) -> list[Sample]:
        samples = [Sample() for _ in contexts]
        streams = [random.Random(seed) for seed in seeds]
        prefill = Prefill(self._cache, contexts, max(limits) - 1, self._device)
        tips = torch.from_numpy(prefill.tips).to(self._device)
        logits = self._forward(prefill.tokens, prefill.positions, prefill, tips)[prefill.tip_of_context]
        rows = list(range(len(contexts)))  # which context each live slot of the cache serves
        while True:
            draws = [streams[row].random() for row in rows]
            histories, made = self._cache.tokens[: len(rows)], len(samples[rows[0]].tokens)
            tokens, logprobs, entropies = self._decoding.choose(logits, draws, histories, made)
            for row, token, logprob, entropy in zip(rows, tokens, logprobs, entropies, strict=True):
                samples[row].tokens.append(token)
                samples[row].logprobs.append(logprob)
                samples[row].entropies.append(entropy)
            stops = self._decoding.stop_ids
            finished = [token in stops or made + 1 >= limits[row] for row, token in zip(rows, tokens, strict=True)]
            former = self._cache.retire(finished)
            if not former:
                return samples
            rows, tokens = [rows[slot] for slot in former], [tokens[slot] for slot in former]
            logits = self._forward(tokens, self._cache.advance(tokens), self._cache, keep=0)

    def _forward(self, tokens: Any, positions: Any, attention: Attention, keep: Tensor | int) -> Tensor:
        inputs = model_inputs(tokens, positions, attention, self._device)
        logits: Tensor = self._model(**inputs, logits_to_keep=keep).logits
        return logits[0]
