"""From logits to tokens, by the settings that `generate` would have used."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper

from vouchrl.train.trl import internals

_UNDERSTOOD = {
    "do_sample", "eos_token_id", "max_new_tokens", "min_new_tokens", "min_p", "repetition_penalty", "suppress_tokens",
    "temperature", "top_k", "top_p",
}  # fmt: skip
_IRRELEVANT = {
    *internals.CONFIG_ORIGIN, "bos_token_id", "cache_implementation", "decoder_start_token_id", "disable_compile",
    "max_length", "output_attentions", "output_hidden_states", "pad_token_id", "transformers_version", "use_cache",
}  # fmt: skip
_WHOLE = 2**60
_BLOCK = 128


def unsupported_settings(settings: Mapping[str, Any]) -> list[str]:
    """The generation settings that `Decoding` would ignore, or cannot sample with."""
    unknown = sorted(settings.keys() - _UNDERSTOOD - _IRRELEVANT)
    is_frozen = settings.get("temperature", 1) <= 0 and settings.get("do_sample", True)
    return [*unknown, "temperature"] if is_frozen else unknown


@dataclass(frozen=True)
class Decoding:
    stop_ids: frozenset[int]
    greedy: bool = False
    temperature: float = 1.0
    loss_temperature: float = 1.0
    """The temperature of the reported log-probabilities. TRL's loss keeps the one that the trainer was built with."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    min_new_tokens: int = 0
    suppress_tokens: Sequence[int] = ()
    _marks: dict[Any, Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], loss_temperature: float) -> "Decoding":
        """Read the fields of a `GenerationConfig`."""
        stops = settings.get("eos_token_id", [])
        same = _UNDERSTOOD - {"do_sample", "eos_token_id", "max_new_tokens"}
        return cls(
            stop_ids=frozenset([stops] if isinstance(stops, int) else stops),
            loss_temperature=loss_temperature,
            greedy=not settings.get("do_sample", True),
            **{name: settings[name] for name in same if settings.get(name) is not None},
        )

    def choose(self, logits: Tensor, marks: Tensor, seen: Tensor | None, made: int) -> tuple[Tensor, Tensor, Tensor]:
        """A token for each row, with its log-probability and the entropy before any truncation or penalty.

        `marks` are uniform in (0, 1], and `made` is how many tokens each row has had this turn. Nothing here moves
        between the host and the device.
        """
        logits = logits.float()
        logprobs = (logits if self.loss_temperature == 1 else logits / self.loss_temperature).log_softmax(-1)
        probs = logprobs.exp()
        entropies = -logprobs.clamp(min=-1e30).mul_(probs).sum(-1)
        scores = self._restrict(logits, seen, made)
        if self.greedy:
            tokens = (logits if scores is None else scores).argmax(-1, keepdim=True)
        else:
            tokens = _drawn(probs if scores is None else scores.softmax(-1), marks[:, None])
        return tokens[:, 0], logprobs.gather(-1, tokens)[:, 0], entropies

    def _restrict(self, logits: Tensor, seen: Tensor | None, made: int) -> Tensor | None:
        """The scores to sample from, in `generate`'s order of steps, or None if they are the loss's distribution."""
        is_banning = self.suppress_tokens or (self.stop_ids and made < self.min_new_tokens)
        is_scaled = self.repetition_penalty != 1 or self.temperature != self.loss_temperature
        if not (is_banning or is_scaled or self.truncates):
            return None
        return self.truncated(self.scores(logits, seen, made))

    def seen(self, histories: Iterable[list[int]], logits: Tensor) -> Tensor | None:
        """Which tokens each row's history has, if the repetition penalty needs to know."""
        if self.repetition_penalty == 1:
            return None
        seen = torch.zeros(logits.shape, dtype=torch.bool)
        for row, history in zip(seen, histories, strict=True):
            row[history] = True
        return seen.to(logits.device)

    def scores(self, logits: Tensor, seen: Tensor | None, made: int | Tensor) -> Tensor:
        """`logits` after the temperature, the penalty and the bans. `made` is one count, or a column of them."""
        scores, penalty = logits / (self.temperature or 1), self.repetition_penalty  # greedy decoding may have 0
        if seen is not None:
            scores = torch.where(seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
        if self.suppress_tokens:
            scores.masked_fill_(self._marked(self.suppress_tokens, logits), -torch.inf)
        if self.min_new_tokens:
            scores.masked_fill_(self._marked(self.stop_ids, logits) & (made < self.min_new_tokens), -torch.inf)
        return scores

    def _marked(self, tokens: Collection[int], logits: Tensor) -> Tensor:
        if (name := (frozenset(tokens), logits.device)) not in self._marks:
            listed = torch.tensor(list(tokens), dtype=torch.long)
            self._marks[name] = torch.isin(torch.arange(logits.shape[1]), listed).to(logits.device)
        return self._marks[name]

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0

    def truncated(self, scores: Tensor) -> Tensor:
        scores = TopKLogitsWarper(self.top_k)(None, scores) if self.top_k > 0 else scores
        if self.top_p < 1:  # transformers' own rule, whose float sum has no fixed order on CUDA
            ascending, order = scores.sort()
            is_cut = _running_totals(ascending.softmax(-1)) <= int((1 - self.top_p) * _WHOLE)
            is_cut[:, -1].fill_(False)
            scores = scores.masked_fill(is_cut.scatter(1, order, is_cut), -torch.inf)
        return MinPLogitsWarper(self.min_p)(None, scores) if self.min_p > 0 else scores


def _running_totals(probabilities: Tensor) -> Tensor:
    """Cumulative sums in units of 1 / `_WHOLE`. Integers add up to the same in any order, and so on any device."""
    return (probabilities * float(_WHOLE)).long().cumsum_(-1)


def _drawn(probabilities: Tensor, marks: Tensor) -> Tensor:
    """The first token whose cumulative probability reaches its row's mark: its block, and then its place in that."""
    rows, count = probabilities.shape
    blocks = (F.pad(probabilities, (0, -count % _BLOCK)) if count % _BLOCK else probabilities).view(rows, -1, _BLOCK)
    block, rest = _reaching(sums := blocks.sum(-1), marks)
    own = blocks.gather(1, block[:, :, None].expand(-1, -1, _BLOCK))[:, 0] / sums.gather(1, block)
    return (block * _BLOCK + _reaching(own, rest)[0]).clamp(max=count - 1)


def _reaching(probabilities: Tensor, marks: Tensor) -> tuple[Tensor, Tensor]:
    """The first place at which the running total reaches each mark, and how far into that place's share the mark is."""
    totals = F.pad(_running_totals(probabilities), (1, 0))
    # The first total that reaches a goal above 0 always belongs to a place with weight.
    goals = torch.minimum((marks * totals[:, -1:]).long().clamp(min=1), totals[:, -1:])
    places = torch.searchsorted(totals, goals).clamp(1, probabilities.shape[1]) - 1
    before = totals.gather(1, places)
    return places, (goals - before).to(marks.dtype) / (totals.gather(1, places + 1) - before)
