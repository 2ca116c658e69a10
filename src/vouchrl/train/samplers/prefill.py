"""Filling the sampler's cache from a prefix tree, with what the last turn left in it."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vouchrl.train.fast.attention import Layer
from vouchrl.train.fast.tree import Indices, Tree
from vouchrl.train.fast.tree_attention import TreeAttention
from vouchrl.train.samplers.cache import GROWTH, Cache

_Store = dict[int, Tensor]


class Prefill:
    """One forward pass that brings `cache` to hold `contexts`, computing only the tokens that it lacks."""

    def __init__(self, cache: Cache, contexts: Sequence[list[int]], room: int, may_be_kept: bool = False) -> None:
        """With `may_be_kept`, a pass over the whole tree attends as the loss will over the same prompts."""
        tree, self._device = Tree(contexts), cache.device
        slot_of = np.full(len(tree), -1)
        for path, (count, slot) in zip(tree.paths, cache.longest_matches(contexts), strict=True):
            slot_of[path[:count]] = slot
        tips = np.array([path[-1] for path in tree.paths])
        slot_of[tips] = -1  # a context's last token always runs, for its logits
        fresh, known = np.flatnonzero(slot_of < 0), np.flatnonzero(slot_of >= 0)

        self.whole_tree = tree if may_be_kept and not len(known) else None
        """The tree of `contexts`, if the pass is over all of it and its products may be kept."""
        self.tokens, self.positions = tree.tokens[fresh], tree.positions[fresh]
        distinct_tips, self.tip_of_context = np.unique(tips, return_inverse=True)
        self.tips = np.searchsorted(fresh, distinct_tips)
        """Which of `tokens` end a context. `tip_of_context` maps each context to one of these."""

        slots, positions = slot_of[known], tree.positions[known]
        is_own = (past_stem := positions - cache.stem_lengths[slots]) >= 0
        self._sources = [self._placed(cache.layers, slots[is_own], (cache.padding[slots] + past_stem)[is_own])]
        if cache.stems:
            self._sources += [self._placed(cache.stems.layers, cache.stems.of_slot[slots[~is_own]], positions[~is_own])]
        self._order = self._moved(np.argsort(np.concatenate([known[is_own], known[~is_own], fresh])))

        cache.lay_out(contexts)
        self._layouts = [(store, self._moved(nodes)) for store, nodes in _layouts(cache, tree, min(room, GROWTH))]
        self._attention = TreeAttention(tree, fresh, self._device, fresh if self.whole_tree else None)

    def _moved(self, index: Indices) -> Tensor:
        return torch.from_numpy(index).to(self._device)

    def _placed(self, store: _Store, slots: Indices, columns: Indices) -> tuple[_Store, Tensor]:
        return store, self._moved(np.stack([slots, columns])[:, :, None, None])

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        nodes = torch.cat([key, value]).permute(2, 0, 1, 3).contiguous()  # [nodes, 2, heads, width]
        _, _, heads, width = nodes.shape
        kinds, head = torch.arange(2, device=key.device)[:, None], torch.arange(heads, device=key.device)
        # Each copy picks rows of `width` numbers from a flat table, which is the fastest gather that there is.
        known = []
        for store, places in self._sources:
            if (old := store.pop(layer.index, None)) is not None and places.numel():
                slots, columns = places.to(key.device)
                rows = ((kinds * old.shape[1] + slots) * heads + head) * old.shape[3] + columns
                known.append(F.embedding(rows, old.view(-1, width)))
        if known:
            nodes = torch.cat([*known, nodes]).index_select(0, self._order.to(key.device))
        for store, layout in self._layouts:
            rows = (layout.to(key.device)[:, None, :] * 2 + kinds[:, :, None, None]) * heads + head[:, None]
            store[layer.index] = F.embedding(rows, nodes.view(-1, width))
        keys, values = nodes.permute(1, 2, 0, 3)
        return self._attention(layer, query, keys[None], values[None])


def _layouts(cache: Cache, tree: Tree, room: int) -> list[tuple[_Store, Indices]]:
    """The node that belongs in each column of each slot, and of each stem."""
    own = np.zeros((cache.live, cache.columns + room), np.int64)
    for row, padding, stem, path in zip(own, cache.padding, cache.stem_lengths, tree.paths, strict=True):
        row[padding : cache.columns] = path[stem:]
    if cache.stems is None:
        return [(cache.layers, own)]
    shared = np.zeros((len(cache.stems.lengths), cache.stems.lengths.max()), np.int64)
    for stem, length, path in zip(cache.stems.of_slot, cache.stem_lengths, tree.paths, strict=True):
        shared[stem, :length] = path[:length]
    return [(cache.layers, own), (cache.stems.layers, shared)]
