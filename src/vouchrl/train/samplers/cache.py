"""The sampler's keys and values: filled from a prefix tree, grown a token at a time, and reused by the next turn."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vouchrl.train.fast.attention import Layer, additive, attend
from vouchrl.train.fast.shapes import GRAIN, length_above
from vouchrl.train.fast.tree import Indices, Tree, common_prefix
from vouchrl.train.fast.tree_attention import TreeAttention

_GROWTH = 128  # columns added at a time, so that a generous token limit costs no memory until it is used


class Cache:
    """Keys and values for a batch of sequences, one [2, slots, heads, columns, width] tensor a layer.

    Sequences are padded on the left, so that all write their next token to the same column. Those still being
    sampled hold the first `live` slots, so that attention reads them without a copy.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.layers: dict[int, Tensor] = {}
        self.tokens: list[list[int]] = []
        """For each slot, the tokens whose keys and values it holds."""
        self.padding: Indices = np.empty(0, np.int64)
        self.live = 0
        self.columns = 0
        self._padding = torch.empty(0)  # on the device
        self._masks: dict[tuple[int, torch.device], Tensor | None] = {}

    def lay_out(self, contexts: Sequence[list[int]]) -> None:
        """Give each context a slot. `Prefill` fills them."""
        self.tokens = [list(context) for context in contexts]
        self.live, self.columns = len(contexts), max(map(len, contexts))
        self.padding = np.array([self.columns - len(context) for context in contexts])
        self._padding = torch.tensor(self.padding).to(self.device)

    def longest_matches(self, contexts: Sequence[list[int]]) -> list[tuple[int, int]]:
        """For each context, how many of its leading tokens some slot holds, and that slot."""
        slots = sorted(range(len(self.tokens)), key=self.tokens.__getitem__)
        matches = []
        for context in contexts:
            place = bisect_left(slots, context, key=self.tokens.__getitem__)
            neighbours = slots[max(place - 1, 0) : place + 1]
            matches.append(max(((common_prefix(context, self.tokens[s]), s) for s in neighbours), default=(0, 0)))
        return matches

    def retire(self, finished: Sequence[bool]) -> list[int]:
        """Move the finished live slots behind the others. Returns the former slot of each one that stays live."""
        live = self.live - sum(finished)
        holes = [slot for slot in range(live) if finished[slot]]
        movers = [slot for slot in range(live, self.live) if not finished[slot]]
        former = list(range(live))
        if holes:
            swap = torch.tensor([holes + movers, movers + holes]).to(self.device)
            for store in self.layers.values():
                to, source = swap.to(store.device)
                store[:, to] = store[:, source]
            self._padding[swap[0]] = self._padding[swap[1]]
            self.padding[holes + movers] = self.padding[movers + holes]
        for hole, mover in zip(holes, movers, strict=True):
            self.tokens[hole], self.tokens[mover] = self.tokens[mover], self.tokens[hole]
            former[hole] = mover
        self.live = live
        return former

    def advance(self) -> Tensor:
        """Make room for one more token in each live slot. Returns their positions."""
        self.columns += 1
        self._masks.clear()
        return self.columns - 1 - self._padding[: self.live]

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attention for one new token in each live slot."""
        first = max(self.columns - layer.window, 0) if layer.window is not None else 0
        start, end, store = first, self.columns, self.layers[layer.index]
        if self.device.type != "cpu":
            start -= start % GRAIN
            end = start + length_above(end - start)
        if store.shape[3] < end:
            store = self.layers[layer.index] = F.pad(store, (0, 0, 0, max(end - store.shape[3], _GROWTH)))
        keys, values = store[:, : self.live, :, start:end]
        keys[:, :, self.columns - 1 - start] = key[0].transpose(0, 1)
        values[:, :, self.columns - 1 - start] = value[0].transpose(0, 1)
        # The query heads that share a key head stand in for tokens, so that each key is read once.
        grouped = query[0].transpose(0, 1).reshape(self.live, key.shape[1], -1, query.shape[3])
        output = attend(layer, grouped, keys, values, self._mask(first, range(start, end), query))
        return output.reshape(1, self.live, query.shape[1], -1)

    def _mask(self, first: int, read: range, like: Tensor) -> Tensor | None:
        """Of the columns that are `read`, a slot sees its own from `first` on."""
        if (name := (first, like.device)) not in self._masks:
            self._masks[name] = None
            if self.device.type != "cpu" or self.padding[: self.live].max() > first:
                columns = torch.arange(read.start, read.stop, device=self.device)
                visible = columns >= self._padding[: self.live, None, None, None].clamp(min=first)
                self._masks[name] = additive(visible & (columns < self.columns), like.dtype).to(like.device)
        return self._masks[name]


class Prefill:
    """One forward pass that brings `cache` to hold `contexts`, computing only the tokens that it lacks."""

    def __init__(self, cache: Cache, contexts: Sequence[list[int]], room: int) -> None:
        tree, device = Tree(contexts), cache.device
        slot_of, column_of = np.full(len(tree), -1), np.zeros(len(tree), np.int64)
        for path, (count, slot) in zip(tree.paths, cache.longest_matches(contexts), strict=True):
            if count:
                slot_of[path[:count]] = slot
                column_of[path[:count]] = cache.padding[slot] + np.arange(count)
        tips = np.array([path[-1] for path in tree.paths])
        slot_of[tips] = -1  # a context's last token always runs, for its logits
        fresh, known = np.flatnonzero(slot_of < 0), np.flatnonzero(slot_of >= 0)

        self.tokens, self.positions = tree.tokens[fresh], tree.positions[fresh]
        distinct_tips, self.tip_of_context = np.unique(tips, return_inverse=True)
        self.tips = np.searchsorted(fresh, distinct_tips)
        """Which of `tokens` end a context. `tip_of_context` maps each context to one of these."""

        cache.lay_out(contexts)
        layout = np.zeros((cache.live, cache.columns + min(room, _GROWTH)), np.int64)
        for row, padding, path in zip(layout, cache.padding, tree.paths, strict=True):
            row[padding : cache.columns] = path

        self._cache, self._attention = cache, TreeAttention(tree, fresh, device)
        indices = slot_of[known], column_of[known], np.argsort(np.concatenate([known, fresh])), layout
        self._indices = [torch.from_numpy(index).to(device) for index in indices]

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        nodes = torch.cat([key, value]).permute(2, 0, 1, 3).contiguous()  # [nodes, 2, heads, width]
        _, _, heads, width = nodes.shape
        slots, columns, node_order, layout = (index.to(key.device) for index in self._indices)
        kinds, head = torch.arange(2, device=key.device)[:, None], torch.arange(heads, device=key.device)
        # Each copy picks rows of `width` numbers from a flat table, which is the fastest gather that there is.
        old = self._cache.layers.pop(layer.index, None)
        if old is not None and len(slots):
            rows = ((kinds * old.shape[1] + slots[:, None, None]) * heads + head) * old.shape[3]
            known = F.embedding(rows + columns[:, None, None], old.view(-1, width))
            nodes = torch.cat([known, nodes]).index_select(0, node_order)
        rows = (layout[:, None, :] * 2 + kinds[:, :, None, None]) * heads + head[:, None]
        self._cache.layers[layer.index] = F.embedding(rows, nodes.view(-1, width))
        keys, values = nodes.permute(1, 2, 0, 3)
        return self._attention(layer, query, keys[None], values[None])
