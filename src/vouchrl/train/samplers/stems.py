"""The beginnings that a batch's contexts share, such as a group's prompt. The cache holds and reads each one once."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vouchrl.train.fast.attention import Layer, additive, attention_weights
from vouchrl.train.fast.tree import Indices, common_prefix

_LEAST_SAVING = 1024  # tokens that are not read again; fewer do not repay attending in two parts


class Stems:
    """For each layer, a [2, stems, heads, columns, width] tensor of keys and values, padded on the right."""

    def __init__(self, of_slot: Indices, lengths: Indices) -> None:
        self.layers: dict[int, Tensor] = {}
        self.of_slot, self.lengths = of_slot, lengths
        self._orders: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}

    @classmethod
    def of(cls, contexts: Sequence[list[int]]) -> "Stems | None":
        """Contexts that share half their tokens get one stem. None if that saves too little."""
        order = sorted(range(len(contexts)), key=contexts.__getitem__)
        of_slot, lengths = np.zeros(len(contexts), np.int64), [len(contexts[order[0]])]
        for before, slot in itertools.pairwise(order):
            shared = min(common_prefix(contexts[before], contexts[slot]), lengths[-1])
            if 2 * shared >= max(len(contexts[slot]), lengths[-1]):
                lengths[-1] = shared
            else:
                lengths.append(len(contexts[slot]))
            of_slot[slot] = len(lengths) - 1
        is_even = np.bincount(of_slot).max() * len(lengths) <= 2 * len(contexts)
        saving = np.array(lengths)[of_slot].sum() - max(lengths) * len(lengths)
        return cls(of_slot, np.array(lengths)) if is_even and saving >= _LEAST_SAVING else None

    def swap(self, slots: list[int], others: list[int]) -> None:
        self.of_slot[slots] = self.of_slot[others]
        self._orders.clear()

    def mask(self, firsts: Indices, like: Tensor) -> Tensor | None:
        """Each live slot sees its stem from its place in `firsts` on."""
        columns = np.arange(self.lengths.max())
        visible = (columns >= firsts[:, None]) & (columns < self.lengths[self.of_slot[: len(firsts)], None])
        return None if visible.all() else additive(torch.from_numpy(visible)[:, None, None], like.dtype)

    def attend(self, layer: Layer, query: Tensor, keys: Tensor, values: Tensor, masks: list[Tensor | None]) -> Tensor:
        """Attention of [slots, key heads, query heads of each, width] over each slot's stem and its own tokens."""
        (stem_keys, stem_values), shape = self.layers[layer.index], query.shape[:3]
        there, back = self._order(shape)

        def by_stem(rows: Tensor, factor: Tensor) -> Tensor:
            grouped = rows.flatten(0, 2).index_select(0, there).view(*factor.shape[:2], -1, rows.shape[3])
            return (grouped @ factor).flatten(0, 2).index_select(0, back).view(*shape, -1)

        parts = [by_stem(query, stem_keys.mT), query @ keys.mT]
        widths, mask = [part.shape[3] for part in parts], None
        if any(own is not None for own in masks):
            blanks = (query.new_zeros(shape[0], 1, 1, width) for width in widths)
            mask = torch.cat([blank if own is None else own for own, blank in zip(masks, blanks, strict=True)], 3)
        weights = attention_weights(layer, torch.cat(parts, 3), query.shape[3], mask).split_with_sizes(widths, 3)
        return by_stem(weights[0], stem_values).add_(weights[1] @ values)

    def _order(self, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """The rows of the live slots' heads in the order of their stems, with spare ones, and the way back."""
        if shape not in self._orders:
            members = [np.flatnonzero(self.of_slot[: shape[0]] == stem) for stem in range(len(self.lengths))]
            table = np.zeros((len(members), max(map(len, members))), np.int64)
            is_real = np.arange(table.shape[1]) < np.array([[len(own)] for own in members])
            table[is_real] = np.concatenate(members)
            there = np.arange(np.prod(shape)).reshape(shape)[table].swapaxes(1, 2)
            real = np.flatnonzero(np.broadcast_to(is_real[:, None, :, None], there.shape))
            back = real[np.argsort(there.ravel()[real])]
            self._orders[shape] = torch.from_numpy(there.ravel()), torch.from_numpy(back)
        return self._orders[shape]
