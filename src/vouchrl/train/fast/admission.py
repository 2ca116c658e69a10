"""Which tier of each fast path a model gets. It is decided by checks on a few made-up tokens, and by no list."""

import functools
import logging
import random
from collections.abc import Sequence
from typing import Any, Literal

import torch

from vouchrl.train.fast.agreement import (
    Rows,
    SamplerKind,
    checked,
    mean_gap,
    packed_gradient_gap,
    packing_gap,
    plain_logprobs,
    plain_loss_logps,
    sampler_gap,
    skipping_gap,
)
from vouchrl.train.fast.structure import why_no_tree
from vouchrl.train.models import bare
from vouchrl.train.samplers.copying import CopyingSampler, UnpaddedSampler
from vouchrl.train.samplers.prefix import PrefixSampler
from vouchrl.train.samplers.protocol import Request

Comparable = Literal["all", "unpadded", "none"]

_SAME_HEAD = 2e-4

log = logging.getLogger(__name__)


class Admission:
    """Each check is made when it is first asked for. Those of the loss need TRL's fused head on `model`."""

    def __init__(self, model: Any, loss_temperature: float = 1.0) -> None:
        self._model, self._temperature, config = model, loss_temperature, model.config.get_text_config()
        # Special tokens are at the two ends of a vocabulary.
        most = min(config.vocab_size, 2000)
        self._tokens = tokens = random.Random(0).choices(range(most // 4, most * 3 // 4), k=24)
        # Two prompts that begin alike and differ in length, and a group whose completions branch.
        long, short = tokens[:9], tokens[:2] + tokens[9:12]
        self._pairs = [(short, tokens[12:16]), (long, tokens[16:20]), (long, tokens[16:17] + tokens[20:23])]

    @functools.cached_property
    def _rows(self) -> Rows:
        ids = torch.tensor([[self._tokens[-1]] * (9 - len(prompt)) + prompt + rest for prompt, rest in self._pairs])
        mask = (torch.arange(13) >= torch.tensor([[9 - len(prompt)] for prompt, _ in self._pairs])).long()
        device = bare(self._model).get_input_embeddings().weight.device
        return Rows(ids.to(device), mask.to(device), mask[:, 9:].bool().to(device))

    @property
    def _scaling_by_length(self) -> str | None:
        """This sets in past a length that no check could afford."""
        rope = getattr(self._model.config.get_text_config(), "rope_parameters", None) or {}
        for part in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
            if part.get("rope_type") in ("dynamic", "longrope"):
                return f"{part['rope_type']} position scaling depends on the length of the batch"
        return None

    @functools.cached_property
    def why_no_tree(self) -> str | None:
        return self._scaling_by_length or checked(why_no_tree)(bare(self._model), self._tokens[:5])

    @functools.cached_property
    def sampler(self) -> SamplerKind | str:
        """The first sampler that agrees with the plain path, or why none does."""
        if reason := self._scaling_by_length:
            return reason
        requests = [Request(prompt, seed, 4 - seed) for seed, (prompt, _) in enumerate(reversed(self._pairs))]
        return first_agreeing(self._model, None if self.why_no_tree is None else CopyingSampler, requests)

    @functools.cached_property
    def why_no_packing(self) -> str | None:
        if self.why_no_tree:
            return self.why_no_tree
        reason = packing_gap(self._model, self._rows) or packed_gradient_gap(self._model, self._rows)
        return reason and f"the packed loss does not fit the model: {reason}"

    @functools.cached_property
    def why_no_skipping(self) -> str | None:
        return self.why_no_packing and skipping_gap(self._model, self._rows)

    @functools.cached_property
    def comparable(self) -> Comparable:
        """The rows for which TRL's loss has the model's own log-probabilities, and so should have a sampler's."""

        @checked
        def differs(model: Any, rows: slice) -> str | None:
            own = torch.cat([plain_logprobs(model, *pair, self._temperature) for pair in self._pairs[rows]])
            return mean_gap(model, own, lambda: plain_loss_logps(model, self._rows.select(rows)), _SAME_HEAD)

        if not differs(self._model, slice(1)):
            return "all"
        if reason := differs(self._model, slice(1, 2)):
            log.warning("TRL's loss does not use this model's own log-probabilities, in stock TRL either: %s", reason)
        return "none" if reason else "unpadded"


def first_agreeing(model: Any, first: SamplerKind | None, requests: Sequence[Request]) -> SamplerKind | str:
    """Try the samplers from `first` on. Returns the one that agrees with the plain path, or why the last does not."""
    kinds: list[SamplerKind] = [PrefixSampler, CopyingSampler, UnpaddedSampler]
    for kind in kinds[kinds.index(first) if first else 0 :]:
        if (reason := sampler_gap(model, kind, requests)) is None:
            return kind
    return f"no sampler of ours fits the model: {reason}"
