"""Advantages from scores, in float32 and in TRL's order of operations, so that they equal TRL's to the last bit."""

from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import nanstd

_FLOOR = 1e-4  # what TRL adds to a standard deviation


def weighted_sum(scores: Tensor, weights: Tensor) -> Tensor:
    """Of [episodes, graders] scores, in which NaN means "not applicable". It is NaN where no grader applies."""
    return (scores * weights).nansum(1).masked_fill(scores.isnan().all(1), torch.nan)


def advantages_of(scores: Tensor, weights: Tensor, args: Any) -> tuple[Tensor, Tensor]:
    """For a whole generation batch: each episode's advantage, and the standard deviation that it is measured by."""
    groups = scores.view(-1, args.num_generations, scores.shape[1])
    if args.multi_objective_aggregation == "normalize_then_sum":
        normal = (groups - groups.nanmean(1, keepdim=True)) / (nanstd(groups, dim=1, keepdim=True) + _FLOOR)
        rewards = (normal.view_as(scores) * weights).nansum(1).masked_fill(scores.isnan().all(1), torch.nan)
        spread = nanstd(rewards).expand_as(rewards)
        return ((rewards - rewards.nanmean()) / (spread + _FLOOR)).nan_to_num(), spread
    rewards = weighted_sum(scores, weights).view(groups.shape[:2])
    spread = nanstd(rewards.flatten()) if args.scale_rewards == "batch" else nanstd(rewards, dim=1, keepdim=True)
    centred = rewards - rewards.nanmean(1, keepdim=True)
    scaled = centred if args.scale_rewards == "none" else centred / (spread + _FLOOR)
    return scaled.flatten().nan_to_num(), spread.expand_as(rewards).flatten()
