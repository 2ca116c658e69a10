"""The decoding loop of our samplers: seeded draws, finished samples dropped, and no transfer within a step."""

import abc
import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vouchrl.core.errors import Fault
from vouchrl.train.fast.linear import sampling_forwards, using
from vouchrl.train.fast.shapes import without_cudnn
from vouchrl.train.models import evaluating
from vouchrl.train.samplers.decoding import Decoding
from vouchrl.train.samplers.protocol import Ended, Request, Sample, Sampler

STEPS_PER_CHECK = 8
"""An accelerator takes this many steps before the host reads their tokens, and learns which samples have ended."""

_MARKS = 256  # random numbers of each sample that go to the device at a time


class SteppingSampler(Sampler):
    """Samples from `model` with dropout off. A subclass keeps the cache, with one slot for each sample."""

    is_exact = True

    def __init__(self, model: Any, decoding: Decoding) -> None:
        self._model, self._decoding = model, decoding
        self._device = model.get_input_embeddings().weight.device
        self._forwards = sampling_forwards(model)

    @abc.abstractmethod
    def _prefill(self, requests: Sequence[Request]) -> Tensor:
        """Give each request a slot, and return its logits."""

    @abc.abstractmethod
    def _step(self, tokens: Tensor) -> Tensor:
        """Add a token to each live slot, and return its logits."""

    @abc.abstractmethod
    def _retire(self, leaving: list[bool], samples: list[Sample]) -> list[int]:
        """Drop these live slots, which hold `samples`. Returns the former slot of each one that stays."""

    def _slots_for(self, samples: int) -> int:
        """How many slots stay live for this many unfinished samples."""
        return samples

    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        samples: dict[int, Sample] = {}
        self.sample_each(requests, samples.update)
        return [samples[row] for row in range(len(requests))]

    def sample_each(self, requests: Sequence[Request], ended: Ended) -> None:
        spare = [requests[0]._replace(limit=1)] * (self._slots_for(len(requests)) - len(requests))
        with evaluating(self._model), using(self._forwards), without_cudnn(), torch.inference_mode():
            self._sample([*requests, *spare], len(requests), ended)

    def _sample(self, requests: list[Request], wanted: int, hand_over: Ended) -> None:
        samples, streams = [Sample() for _ in requests], [random.Random(request.seed) for request in requests]
        logits, rows, made = self._prefill(requests), list(range(len(requests))), 0  # `rows`: each live slot's request
        seen, unfinished = self._decoding.seen((request.context for request in requests), logits), set(rows)
        marks, most = logits.new_empty(0, 0), 1 if self._device.type == "cpu" else STEPS_PER_CHECK
        while True:
            left = [requests[row].limit - made for row in unfinished]
            if not len(marks):
                marks = _marks([streams[row] for row in rows], min(max(*left, 1), _MARKS), logits.device)
            steps, results = max(min(*left, most, len(marks)), 1), []
            for step in range(steps):
                tokens, logprobs, entropies = self._decoding.choose(logits, marks[step], seen, made + step)
                results.append(torch.stack([tokens.float(), logprobs, entropies], 1))
                seen = None if seen is None else seen.scatter_(1, tokens[:, None], True)
                logits = self._step(tokens) if step + 1 < steps else logits
            marks, made = marks[steps:], made + steps
            drawn = dict(zip(rows, torch.stack(results, 1).tolist(), strict=True))
            done = [row for row in sorted(unfinished) if self._extend(samples[row], drawn[row], requests[row].limit)]
            unfinished.difference_update(done)
            if new := {row: samples[row] for row in done if row < wanted}:
                hand_over(new)
            ended = [slot for slot, row in enumerate(rows) if row not in unfinished]
            if leaving := set(ended[: max(len(rows) - self._slots_for(len(unfinished)), 0)]):
                former = self._retire([slot in leaving for slot in range(len(rows))], [samples[row] for row in rows])
                if not former:
                    return
                rows, kept = [rows[slot] for slot in former], torch.tensor(former).to(logits.device)
                tokens, marks, seen = tokens[kept], marks[:, kept], None if seen is None else seen[kept]
            logits = self._step(tokens)

    def _extend(self, sample: Sample, drawn: list[list[float]], limit: int) -> bool:
        """Add tokens to `sample` up to its end. Returns whether it has ended."""
        for token, logprob, entropy in drawn:
            if math.isnan(logprob):
                raise Fault("the model's logits are not finite: its weights have diverged, or its precision is too low")
            sample.tokens.append(int(token))
            sample.logprobs.append(logprob)
            sample.entropies.append(entropy)
            if token in self._decoding.stop_ids or len(sample.tokens) >= limit:
                return True
        return False


def _marks(streams: list[random.Random], steps: int, device: torch.device) -> Tensor:
    """The next numbers of each stream, in (0, 1], as [steps, streams]."""
    marks = torch.tensor([[1 - stream.random() for stream in streams] for _ in range(steps)], dtype=torch.float64)
    return (marks.float() if device.type == "mps" else marks).to(device)
