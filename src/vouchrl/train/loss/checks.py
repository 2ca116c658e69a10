"""What every step checks: that it trains on what was sampled, and on nothing that the environment wrote."""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vouchrl.core.episode import Episode
from vouchrl.core.errors import CheckFailed
from vouchrl.train.loss.batch import Batch, loss_mask
from vouchrl.train.models import dropout_is_on, is_full_precision

FULL_PRECISION_TOLERANCE = 0.01
"""In float32, the limit on the largest difference between the sampler's and the trainer's log-probabilities."""
LOW_PRECISION_TOLERANCE = 0.35
"""With 16 bits, routed experts or a model's own decoding a few tokens differ widely, so this limit is on the mean."""

log = logging.getLogger(__name__)


def check_episode(episode: Episode) -> None:
    """Refuse a rollout whose parts do not fit together."""
    count, logprobs = len(episode.completion_ids), episode.logprobs
    if not episode.prompt_ids or not count:
        problem = "has no prompt or no completion tokens"
    elif len(episode.mask) != count or (logprobs is not None and len(logprobs) != count):
        part, size = ("mask", len(episode.mask)) if len(episode.mask) != count else ("logprobs", len(logprobs or []))
        problem = f"has {count} completion tokens but {size} entries in its {part}"
    elif not set(episode.mask) <= {0, 1}:
        problem = "has a mask with values other than 0 and 1"
    elif any(value > 1e-3 for value in logprobs or []):
        problem = "has a log-probability above 0"
    else:
        return
    raise CheckFailed(f"episode {episode.id} {problem}")


def per_token(rows: Sequence[list[float] | None], like: Tensor) -> Tensor:
    """A table with a value for each completion token, shaped as `like`, with NaN where there is none."""
    table = torch.full(like.shape, torch.nan)
    for place, row in zip(table, rows, strict=True):
        if row is not None:
            place[: len(row)] = torch.tensor(row[: len(place)])
    return table.to(like.device)


@dataclass
class Checks:
    """Counts of what was checked, and of what could not be and why. A failed check raises `CheckFailed`."""

    episodes: int = 0
    """Episodes that entered the loss with the tokens and the mask of their rollout."""
    logprobs: int = 0
    """Tokens on whose log-probability the sampler and the trainer agreed."""
    largest_logprob_gap: float = 0.0
    logprobs_not_checked: dict[str, int] = field(default_factory=dict)

    @classmethod
    def total(cls, parts: Sequence["Checks"]) -> "Checks":
        return cls(
            sum(part.episodes for part in parts),
            sum(part.logprobs for part in parts),
            max(part.largest_logprob_gap for part in parts),
            dict(sum((Counter(part.logprobs_not_checked) for part in parts), Counter[str]())),
        )

    def check_tokens(self, inputs: Batch, may_drop_truncated: bool) -> None:
        """Check that a micro-batch has the tokens and the masks of its episodes."""
        mask = inputs["completion_mask"] * inputs.get("tool_mask", 1)
        parts = (inputs["prompt_ids"], inputs["prompt_mask"].bool(), inputs["completion_ids"], mask)
        for episode, prompt, real, completion, trained in zip(
            inputs["episodes"], *(p.cpu() for p in parts), strict=True
        ):
            if may_drop_truncated and not trained.any():
                continue
            count = len(episode.completion_ids)
            if prompt[real].tolist() != episode.prompt_ids or completion[:count].tolist() != episode.completion_ids:
                raise CheckFailed(f"episode {episode.id}: the tokens to be trained on are not those that were sampled")
            if trained[:count].tolist() != episode.mask or trained[count:].any():
                raise CheckFailed(f"episode {episode.id}: the loss would cover tokens other than the policy's own")
            self.episodes += 1

    def check_logprobs(self, batch: Batch, logps: Tensor, computed: Tensor, trainer: Any) -> None:
        """Compare the trainer's `logps` at the `computed` tokens with the sampler's, or count why that cannot be."""
        sampled, is_engine = loss_mask(batch), bool(batch.get("sampled_by_vllm", False))
        if not (is_engine or batch.get("sampled_exactly", True)):
            self._skip("another sampler, whose log-probabilities may be absent or truncated", sampled)
        elif int(batch["sampled_at_step"]) != trainer.state.global_step:
            self._skip("the weights have moved since sampling", sampled)
        elif trainer.model.training and dropout_is_on(trainer.model):
            self._skip("dropout is on", sampled)
        else:
            self._skip("no advantage, so no forward pass", sampled & ~computed)
            if (comparable := trainer.path_choice.comparable) != "all":
                same = computed & batch["prompt_mask"].bool().all(1, keepdim=True) & (comparable == "unpadded")
                self._skip("TRL's loss gives this model other log-probabilities than its own", computed & ~same)
                computed = same
            episodes = batch["episodes"]
            if len(gaps := (logps.detach().float() - per_token([e.logprobs for e in episodes], logps)).abs()[computed]):
                if is_engine:
                    trainer.engine_watch.compare(gaps, batch, computed)
                else:
                    is_precise = trainer.path_choice.has_tree_sampler and is_full_precision(trainer.model, trainer.args)
                    _require_small(gaps, episodes[0].batch, is_precise)
                self.count(gaps)

    def count(self, gaps: Tensor) -> None:
        self.logprobs += int(gaps.isfinite().sum())
        self.largest_logprob_gap = max(self.largest_logprob_gap, gaps.nan_to_num(0, 0).max().item())

    def _skip(self, reason: str, where: Tensor) -> None:
        if count := int(where.sum()):
            self.logprobs_not_checked[reason] = self.logprobs_not_checked.get(reason, 0) + count


def _require_small(gaps: Tensor, batch: int, full_precision: bool) -> None:
    kind, gap = ("largest", gaps.max().item()) if full_precision else ("mean", gaps.mean().item())
    tolerance = FULL_PRECISION_TOLERANCE if full_precision else LOW_PRECISION_TOLERANCE
    if not gap <= tolerance:
        raise CheckFailed(
            f"the sampler and the trainer disagree on the log-probabilities of batch {batch}: "
            f"the {kind} difference is {gap:.3g}, and the tolerance {tolerance}"
        )


def dominant_answer(answers: Sequence[tuple[int, str]]) -> str | None:
    """The answer that nearly all of these (prompt's hash, answer) pairs give, if their prompts are several."""
    if len({prompt for prompt, _ in answers}) < 8:
        return None
    answer, count = Counter(answer for _, answer in answers).most_common(1)[0]
    return answer if count >= 0.95 * len(answers) else None


def answers_of(episodes: Sequence[Episode]) -> list[tuple[int, str]]:
    return [(hash(tuple(episode.prompt_ids)), episode.answer) for episode in episodes]


class CollapseWatch:
    """Warns once when the last batches gave one answer whatever the prompt."""

    def __init__(self, batches: int = 10) -> None:
        self._recent: deque[list[tuple[int, str]]] = deque(maxlen=batches)
        self._warned = False

    def add(self, episodes: Sequence[Episode]) -> None:
        self._recent.append(answers_of(episodes))
        if self._warned or len(self._recent) != self._recent.maxlen:
            return
        if (answer := dominant_answer([pair for batch in self._recent for pair in batch])) is not None:
            self._warned = True
            log.warning("the policy has collapsed to one answer, %r, whatever the prompt", answer[:80])
