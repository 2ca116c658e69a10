"""Picking rows of a tensor, with a backward pass that adds in one order on every device."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vouchrl.train.fast.tree import Indices


class Gather:
    """`rows[index]`, where an index may repeat.

    torch's own backward pass adds the repeats atomically, in any order. Here they are added in rounds, and no round has
    an index twice.
    """

    def __init__(self, index: Indices, device: torch.device) -> None:
        self._index, self.index = index, torch.from_numpy(index).to(device)

    def __call__(self, rows: Tensor) -> Tensor:
        picked: Tensor = _Picking.apply(rows, self)  # type: ignore[no-untyped-call]
        return picked

    @functools.cached_property
    def rounds(self) -> tuple[Tensor, list[int]]:
        """The places of the index, round by round, and the size of each round."""
        order = np.argsort(self._index, kind="stable")
        repeats = np.empty_like(order)
        repeats[order] = np.arange(len(order)) - np.searchsorted(self._index[order], self._index[order])
        places = torch.from_numpy(np.argsort(repeats, kind="stable")).to(self.index.device)
        return places, np.bincount(repeats, minlength=1).tolist()


class _Picking(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, gather: Gather) -> Tensor:
        context.gather, context.shape = gather, rows.shape
        return rows.index_select(0, gather.index.to(rows.device))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        places, sizes = context.gather.rounds
        targets, total = context.gather.index[places].to(gradient.device), gradient.new_zeros(context.shape)
        parts = gradient.index_select(0, places.to(gradient.device)).split(sizes)
        for target, part in zip(targets.split(sizes), parts, strict=True):
            total.index_add_(0, target, part)
        return total, None
