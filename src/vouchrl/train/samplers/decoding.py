"""From logits to tokens, by the settings that `generate` would have used."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from vouchrl.core.errors import Fault
from vouchrl.train.trl import internals

_UNDERSTOOD = {
    "do_sample", "eos_token_id", "max_new_tokens", "min_new_tokens", "min_p", "repetition_penalty", "suppress_tokens",
    "temperature", "top_k", "top_p",
}  # fmt: skip
_IRRELEVANT = {
    *internals.CONFIG_ORIGIN, "bos_token_id", "cache_implementation", "disable_compile", "max_length",
    "output_attentions", "output_hidden_states", "pad_token_id", "transformers_version", "use_cache",
}  # fmt: skip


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

    def choose(
        self, logits: Tensor, draws: Sequence[float], histories: Sequence[list[int]], made: int
    ) -> tuple[list[int], list[float], list[float]]:
        """A token for each row, with its log-probability and the entropy before any truncation or penalty.

        `draws` are uniform in [0, 1), and `made` is how many tokens each row has had this turn.
        """
        logits = logits.float()
        logprobs = (logits if self.loss_temperature == 1 else logits / self.loss_temperature).log_softmax(-1)
        probs = logprobs.exp()
        entropies = -(probs * logprobs).nansum(-1)
        if logprobs[:, 0].isnan().any():
            raise Fault("the model's logits are not finite: its weights have diverged, or its precision is too low")
        scores = self._restrict(logits, histories, made)
        if self.greedy:
            tokens = (logits if scores is None else scores).argmax(-1, keepdim=True)
        else:
            weights = probs if scores is None else scores.softmax(-1)
            wide = torch.float32 if logits.device.type == "mps" else torch.float64
            totals = weights.cumsum(-1, dtype=wide)
            marks = (1 - torch.tensor(draws, dtype=torch.float64)).to(wide).to(logits.device)
            # The first total that reaches a mark in (0, 1] always belongs to a token with weight.
            tokens = torch.searchsorted(totals, marks[:, None] * totals[:, -1:])
        return tokens[:, 0].tolist(), logprobs.gather(-1, tokens)[:, 0].tolist(), entropies.tolist()

    def _restrict(self, logits: Tensor, histories: Sequence[list[int]], made: int) -> Tensor | None:
        """The scores to sample from, in `generate`'s order of steps, or None if they are the loss's distribution."""
        is_banning = self.suppress_tokens or (self.stop_ids and made < self.min_new_tokens)
        is_scaled = self.repetition_penalty != 1 or self.temperature != self.loss_temperature
        if not (is_banning or is_scaled or self.truncates):
            return None
        return self.truncated(self.scores(logits, histories, [made] * len(logits)))

    def scores(self, logits: Tensor, histories: Iterable[list[int]], made: Sequence[int]) -> Tensor:
        """`logits` after the temperature, the penalty and the bans. Each row has its own history and count."""
        scores = logits / (self.temperature or 1)  # greedy decoding may have 0
        if self.repetition_penalty != 1:
            for row, history in zip(scores, histories, strict=True):
                seen = row[history]
                row[history] = torch.where(seen < 0, seen * self.repetition_penalty, seen / self.repetition_penalty)
        scores[:, list(self.suppress_tokens)] = -torch.inf
        if early := [[row] for row, count in enumerate(made) if count < self.min_new_tokens]:
            scores[early, list(self.stop_ids)] = -torch.inf
        return scores

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0

    def truncated(self, scores: Tensor) -> Tensor:
        warpers = [TopKLogitsWarper(self.top_k)] if self.top_k > 0 else []
        warpers += [TopPLogitsWarper(self.top_p)] if self.top_p < 1 else []
        warpers += [MinPLogitsWarper(self.min_p)] if self.min_p > 0 else []
        for warper in warpers:
            scores = warper(None, scores)
        return scores
