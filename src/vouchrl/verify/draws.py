"""Whether sampled tokens are those that their seeds draw from the model's logits.

Our sampler takes the first token whose cumulative probability reaches a mark that the seed fixes. If each logit may be
off by `e`, the log-odds of a cumulative probability may be off by `2e`. So a token's `distance` is how far the mark is
from the token's interval in log-odds, and rounding is measured in the same unit.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vouchrl.core.episode import Episode
from vouchrl.core.seeds import derive_seed
from vouchrl.runs.plans import Plan
from vouchrl.train.fast.agreement import SamplerKind, plain_logprobs
from vouchrl.train.rollouts.recorded import turns_of
from vouchrl.train.rounding import MARGIN, other_rounding
from vouchrl.train.samplers.decoding import Decoding
from vouchrl.train.samplers.prefix import PrefixSampler
from vouchrl.train.samplers.protocol import Request
from vouchrl.verify.logits import Logits

LOOSEST = 2.0
"""A wider tolerance, in log-odds, would let most tokens be picked, so it shows nothing."""

_LIKELIEST = 64
_ROUTED_TRIALS = 12
_WITNESSES = 4
_MOST_WITNESSED = 4096
_MOST_SAMPLED_AGAIN = 32
_OF_VLLM = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "stop_token_ids": "eos_token_id"}


def generation_settings(plan: Plan, changes: dict[str, Any]) -> dict[str, Any]:
    """How a step sampled, given the `sampling` of its line in the ledger."""
    if (grpo := plan["grpo"])["use_vllm"]:  # it takes nothing from the model's own generation settings
        own = {"stop_token_ids": plan["bound"]["model.stop_tokens"], "repetition_penalty": grpo["repetition_penalty"]}
        own |= {"structured_outputs": grpo["vllm_structured_outputs_regex"], **(grpo["generation_kwargs"] or {})}
        return {_OF_VLLM.get(name, name): value for name, value in own.items() if value is not None and name != "seed"}
    stops = (plan["grpo"]["generation_kwargs"] or {}).get("eos_token_id", plan["bound"]["model.stop_tokens"])
    settings = {"eos_token_id": stops, **plan["bound"]["model.generation"], **changes}
    return {name: value for name, value in settings.items() if value is not None and name != "own_sampler"}


def end_fault(episodes: Sequence[Episode], plan: Plan, settings: dict[str, Any]) -> str | None:
    """A turn ends at its first stop token, or else at its limit."""
    stops, context = Decoding.from_settings(settings, 1.0).stop_ids, plan["env"].get("context", math.inf)
    most = settings.get("max_new_tokens", plan["grpo"]["max_completion_length"]) or context
    for episode in episodes:
        for turn in turns_of(episode) or [range(1)]:
            *body, last = episode.completion_ids[turn.start : turn.stop]
            limit = min(most, context - len(episode.prompt_ids) - turn.start)
            is_cut_short = last not in stops and len(turn) < limit < math.inf
            if is_cut_short or len(turn) > limit or not stops.isdisjoint(body) or not episode.mask[0]:
                return f"a turn of episode {episode.id} does not end at its first stop token or at its limit"
    return None


@dataclass(frozen=True)
class Fit:
    """How well some episodes fit the model. The tensors have an entry for each episode."""

    names: list[str]
    distances: Tensor
    """The largest distance of a token."""
    gaps: Tensor
    """The largest difference between a log-probability and the ledger's."""
    tokens: int
    exact_tokens: int
    witnesses: Tensor
    """Some log-probabilities at each token. Between two replays, they show how far the models have drifted apart."""

    @property
    def errors(self) -> Tensor:
        return torch.maximum(self.distances, self.gaps)


class Draws:
    """Checks episodes against one model. `tolerance` is what the rounding that has been measured so far allows."""

    def __init__(self, logits: Logits, precision: str, sampler: SamplerKind | None) -> None:
        self.logits, self._precision, self._sampler, self.tolerance = logits, precision, sampler, 0.0

    def fit(
        self, episodes: Sequence[Episode], decoding: Decoding, has_draws: bool = True, has_logprobs: bool = True
    ) -> Fit:
        """The two flags say which of the tokens' draws and log-probabilities the sampler guarantees."""
        tokens = list(_sampled_tokens(episodes))
        owners = torch.tensor([token[0] for token in tokens])
        distances, gaps, witnesses = [], [], []
        for part, logits in self.logits.of(episodes):
            numbers, places, made, marks = zip(*tokens[part], strict=True)
            own = [(episodes[number], place) for number, place in zip(numbers, places, strict=True)]
            chosen = torch.tensor([[e.completion_ids[place]] for e, place in own], device=logits.device)
            logprobs = (logits / decoding.loss_temperature).log_softmax(-1)
            found = logprobs.gather(-1, chosen).cpu()
            gaps.append((found[:, 0] - torch.tensor([e.logprobs[p] if e.logprobs else math.nan for e, p in own])).abs())
            if part.start < _MOST_WITNESSED:
                witnesses.append(torch.cat([found, logprobs[:, :: logits.shape[1] // _WITNESSES].cpu()], 1))
            histories = (e.prompt_ids + e.completion_ids[:place] for e, place in own)
            counts = torch.tensor(made, device=logits.device)[:, None]
            scores = decoding.scores(logits, decoding.seen(histories, logits), counts)
            distances.append(_distances(scores, chosen, marks, decoding).cpu() if has_draws else torch.zeros(len(own)))

        def largest(values: Tensor) -> Tensor:
            return torch.zeros(len(episodes)).scatter_reduce(0, owners, values.nan_to_num(math.inf, math.inf), "amax")

        every = torch.cat(distances)
        names, exact = [episode.id for episode in episodes], int((every == 0).sum())
        return Fit(
            names,
            largest(every),
            largest(torch.cat(gaps) if has_logprobs else 0 * owners.float()),
            len(tokens),
            exact,
            torch.cat(witnesses),
        )

    def allow_for_rounding(self, episodes: Sequence[Episode], fit: Fit, decoding: Decoding) -> None:
        """Measure rounding on the episode that fits worst, unless what was measured before allows for it."""
        if self.tolerance and fit.errors.max() <= self.tolerance:
            return
        worst, model = [episodes[int(fit.errors.argmax())]], self.logits.model
        likeliest = [part.log_softmax(-1).topk(min(_LIKELIEST, part.shape[1])) for _, part in self.logits.of(worst)]
        temperature = min(decoding.temperature or 1.0, decoding.loss_temperature)
        scale = max(decoding.repetition_penalty, 1 / decoding.repetition_penalty) / temperature
        # Where rounding can send a token to another expert, one trial shows that only about half of the time.
        for _ in range(_ROUTED_TRIALS if hasattr(model.config, "num_experts_per_tok") else 1):
            with other_rounding(model, self._precision):
                for top, (_, part) in zip(likeliest, self.logits.of(worst), strict=True):
                    error = float((part.log_softmax(-1).gather(-1, top.indices) - top.values).abs().max())
                    self.tolerance = max(self.tolerance, MARGIN * error * scale, 1e-5)
            if fit.errors.max() <= self.tolerance:
                return
        if self._sampler not in (None, PrefixSampler):
            self.tolerance = max(self.tolerance, MARGIN * self._error_of_decoding(episodes, decoding) * scale)

    def _error_of_decoding(self, episodes: Sequence[Episode], decoding: Decoding) -> float:
        """A model's own cache may compute otherwise than its whole pass does. Sample again, to see by how much."""
        assert self._sampler is not None
        turns = [(e, turn, places) for e in episodes for turn, places in enumerate(turns_of(e))][:_MOST_SAMPLED_AGAIN]
        requests = [
            Request(e.prompt_ids + e.completion_ids[: places.start], derive_seed(e.seed, turn), len(places))
            for e, turn, places in turns
        ]
        model, error = self.logits.model, 0.0
        for request, sample in zip(requests, self._sampler(model, decoding).sample(requests), strict=True):
            with torch.no_grad():
                plain = plain_logprobs(model, request.context, sample.tokens, decoding.loss_temperature).cpu()
            error = max(error, float((plain - torch.tensor(sample.logprobs)).abs().max()))
        return error


def _sampled_tokens(episodes: Sequence[Episode]) -> Iterator[tuple[int, int, int, float]]:
    """For each token: its episode, its place in the completion and in its turn, and its mark."""
    for number, episode in enumerate(episodes):
        for turn, places in enumerate(turns_of(episode)):
            stream = random.Random(derive_seed(episode.seed, turn))
            yield from ((number, place, made, 1 - stream.random()) for made, place in enumerate(places))


def _distances(scores: Tensor, chosen: Tensor, marks: Sequence[float], decoding: Decoding) -> Tensor:
    own = scores.gather(-1, chosen)[:, 0]
    if decoding.greedy:
        return scores.amax(-1) - own
    odds = torch.tensor(marks, dtype=torch.float64).logit(1e-16).float().to(scores.device)
    kept = decoding.truncated(scores.clone()) if decoding.truncates else scores
    distances = _from_interval(kept, kept, chosen, odds)
    if not decoding.truncates:
        return distances
    # Rounding can also move a token across the cut, which moves every interval. Try wider and wider errors.
    rows, width = distances.nonzero()[:, 0], 1e-5
    while width < 2 * LOOSEST and len(rows := rows[distances[rows] > width]):
        sure, possible = (_kept_at(scores[rows], decoding, error) for error in (-width, width))
        fits = _from_interval(sure, possible, chosen[rows], odds[rows]) <= width
        distances[rows[fits]], width = width, width * (4 if width < 0.01 else 1.5)
    return distances


def _kept_at(scores: Tensor, decoding: Decoding, error: float) -> Tensor:
    """`scores` with the tokens cut that are cut even if `error` is in their favour, or against them if negative."""
    top_p = decoding.top_p and 1 / (1 + (1 / decoding.top_p - 1) * math.exp(-error))
    kept = scores
    # These two cut by rank, so a token crosses the cut by changing places with the nearest one on its other side.
    for cut in (Decoding(frozenset(), top_k=decoding.top_k), Decoding(frozenset(), top_p=top_p)):
        if cut.truncates:
            is_cut = cut.truncated(kept).isinf()
            if error > 0:
                nearest = scores.masked_fill(is_cut, math.inf).amin(-1, keepdim=True)
            else:
                nearest = scores.masked_fill(~is_cut, -math.inf).amax(-1, keepdim=True)
            kept = kept.masked_fill(scores < nearest - error, -math.inf)
    floor = math.log(decoding.min_p) if decoding.min_p else -math.inf
    return kept.masked_fill(scores < scores.amax(-1, keepdim=True) + floor - error, -math.inf)


def _from_interval(sure: Tensor, possible: Tensor, chosen: Tensor, odds: Tensor) -> Tensor:
    """How far `odds` are from the widest interval that the chosen token has, if the tokens in `sure` are all kept."""
    peak, places = possible.amax(-1, keepdim=True), torch.arange(possible.shape[1], device=possible.device)
    most = (possible - peak).exp_()
    least, own = most if sure is possible else (sure - peak).exp_(), most.gather(-1, chosen)[:, 0]
    below, above = ([torch.where(side, weights, 0).sum(-1) for weights in (least, most)[: 1 + (sure is not possible)]]
                    for side in (places < chosen, places > chosen))  # fmt: skip
    low, high = (below[0] / (own + above[-1])).log(), ((below[-1] + own) / above[0]).log()
    return torch.where(own > 0, torch.maximum(low - odds, odds - high).clamp(min=0), math.inf)
