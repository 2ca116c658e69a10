"""A batch as TRL's loss takes it, and the plain functions that make one from episodes and cut it into micro-batches."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NotRequired, TypedDict, cast

import torch
from torch import Tensor
from trl.trainer.utils import pad

from vouchrl.core.episode import Episode


class Batch(TypedDict):
    """Prompts are padded on the left and completions on the right. TRL adds keys for images, and a subclass any."""

    prompt_ids: Tensor
    prompt_mask: Tensor
    completion_ids: Tensor
    completion_mask: Tensor
    tool_mask: NotRequired[Tensor]
    """0 where the environment wrote the token."""
    advantages: Tensor
    num_items_in_batch: Tensor
    """How many tokens the loss covers in the whole generation batch, on all ranks."""
    sampling_per_token_logps: NotRequired[Tensor]
    sampling_mask: NotRequired[Tensor]
    """For each completion token, the candidates that it was drawn from, padded with -1."""
    old_per_token_logps: NotRequired[Tensor]
    ref_per_token_logps: NotRequired[Tensor]
    episodes: NotRequired[list[Episode]]
    sampled_at_step: NotRequired[Tensor]
    sampled_exactly: NotRequired[Tensor]
    """Whether the sampler guarantees the log-probabilities that the loss will compute."""
    sampled_by_vllm: NotRequired[Tensor]
    """Whether vLLM's log-probabilities should be those, to within its rounding."""


class Padding:
    """How a trainer pads. With `mask_truncated_completions`, the loss covers only completions that end in `stops`."""

    def __init__(self, args: Any, pad_id: int, stops: Collection[int]) -> None:
        self.pad_id, self._stops, self._args = pad_id, {*stops, pad_id}, args

    def __call__(self, rows: Sequence[Any], filler: int = 0, side: str = "right") -> Tensor:
        padded: Tensor = pad([torch.as_tensor(row) for row in rows], filler, side, self._args.pad_to_multiple_of)
        return padded.to(self._args.device)

    def is_truncated(self, episode: Episode) -> bool:
        return episode.completion_ids[-1] not in self._stops

    def is_trained(self, episode: Episode) -> bool:
        return not (self._args.mask_truncated_completions and self.is_truncated(episode))

    def trained_tokens(self, episodes: Sequence[Episode]) -> int:
        return sum(sum(episode.mask) for episode in episodes if self.is_trained(episode))


def batch_of(episodes: Sequence[Episode], padding: Padding, trained_tokens: int) -> Batch:
    """The tensors of episodes that have their advantages. `trained_tokens` counts their whole generation batch."""
    prompt_ids = padding([episode.prompt_ids for episode in episodes], padding.pad_id, "left")
    batch: Batch = {
        "prompt_ids": prompt_ids,
        "prompt_mask": padding([[1] * len(episode.prompt_ids) for episode in episodes], 0, "left"),
        "completion_ids": padding([episode.completion_ids for episode in episodes], padding.pad_id),
        "completion_mask": padding([[int(padding.is_trained(episode))] * len(episode.mask) for episode in episodes]),
        "tool_mask": padding([episode.mask for episode in episodes]),
        "advantages": torch.tensor([episode.advantage for episode in episodes], device=prompt_ids.device),
        "num_items_in_batch": torch.tensor(trained_tokens, device=prompt_ids.device),
    }
    if all(episode.supports for episode in episodes):
        masks = [pad([torch.tensor(ids) for ids in episode.supports or []], -1) for episode in episodes]
        batch["sampling_mask"] = padding(masks, -1)
    return batch


def tokens_of(batch: Batch) -> tuple[Tensor, Tensor]:
    """Each row's prompt and completion as one, and their attention mask."""
    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
    return ids, torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1)


def loss_mask(batch: Batch) -> Tensor:
    return (batch["completion_mask"] * batch.get("tool_mask", 1)).bool()


def signal_mask(batch: Batch) -> Tensor:
    """The part of `loss_mask` that is in episodes with an advantage."""
    mask = loss_mask(batch)
    return mask & (batch["advantages"].reshape(len(mask), -1) != 0).any(1, keepdim=True)


def micro_batches(batch: Batch, args: Any, micro_step: int) -> list[Batch]:
    """Cut a generation batch that begins at `micro_step`, keeping the episodes of a group next to each other.

    Where the batch feeds several optimiser steps, each gets the episodes that TRL would give it: a random share,
    ordered by length among the micro-batches that always train together. The draw is made even for a single step, so
    that torch's random state moves as it does in TRL.
    """
    count, accumulation = args.steps_per_generation, args.gradient_accumulation_steps
    lengths = batch["completion_mask"].sum(1).cpu()
    order, size = torch.randperm(len(lengths)), len(lengths) // count
    micro_steps = micro_step - micro_step % (count * args.num_iterations) + torch.arange(len(order)) // max(size, 1)
    steps = sum((micro_steps + again * count) // accumulation for again in range(args.num_iterations))
    order = order[(steps * (lengths.max() + 1) + lengths[order]).argsort(stable=True)][: count * size]
    # Optimiser steps begin only at multiples of this many micro-batches, so sorting moves no episode to another step.
    span = math.gcd(count, accumulation)
    return [_select(batch, rows) for rows in order.view(-1, span * size).sort().values.view(-1, size).tolist()]


def _select(batch: Batch, rows: list[int]) -> Batch:
    def pick(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value[rows] if value.ndim else value
        return [value[row] for row in rows] if isinstance(value, list) else value

    return cast(Batch, {name: pick(value) for name, value in batch.items()})
