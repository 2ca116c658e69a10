"""The sampler's keys and values: filled from a prefix tree, grown a token at a time, and reused by the next turn."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vouchrl.train.fast.attention import Layer, TreeAttention, additive, attend
from vouchrl.train.fast.tree import Indices, Tree, common_prefix

_GROWTH = 128  # columns added at a time, so that a generous token limit costs no memory until it is used


class Cache:
    """Keys and values for a batch of sequences, one [2, slots, heads, columns, width] tensor a layer.

    Sequences are padded on the left, so that all write their next token to the same column. Those still being
    sampled hold the first `live` slots, so that attention reads them without a copy.
    """

    def __init__(self) -> None:
        self.layers: dict[int, Tensor] = {}
        self.tokens: list[list[int]] = []
        """For each slot, the tokens whose keys and values it holds."""
        self.padding: Indices = np.empty(0, np.int64)
        self.live = 0
        self.columns = 0
        self._masks: dict[tuple[int | None, torch.device], Tensor | None] = {}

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
            for store in self.layers.values():
                store[:, holes + movers] = store[:, movers + holes]
            self.padding[holes + movers] = self.padding[movers + holes]
        for hole, mover in zip(holes, movers, strict=True):
            self.tokens[hole], self.tokens[mover] = self.tokens[mover], self.tokens[hole]
            former[hole] = mover
        self.live = live
        return former

    def advance(self, tokens: Sequence[int]) -> Indices:
        """Make room for one more token in each live slot. Returns their positions."""
        for held, token in zip(self.tokens, tokens, strict=False):
            held.append(token)
        self.columns += 1
        self._masks.clear()
        return self.columns - 1 - self.padding[: self.live]

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attention for the tokens given to `advance`."""
        store = self.layers[layer.index]
        if store.shape[3] < self.columns:
            store = self.layers[layer.index] = F.pad(store, (0, 0, 0, _GROWTH))
        start = max(self.columns - layer.window, 0) if layer.window is not None else 0
        keys, values = store[:, : self.live, :, start : self.columns]
        keys[:, :, -1] = key[0].transpose(0, 1)
        values[:, :, -1] = value[0].transpose(0, 1)
        # The query heads that share a key head stand in for tokens, so that each key is read once.
        grouped = query[0].transpose(0, 1).reshape(self.live, key.shape[1], -1, query.shape[3])
        output = attend(layer, grouped, keys, values, self._mask(start, query))
        return output.reshape(1, self.live, query.shape[1], -1)

    def _mask(self, start: int, like: Tensor) -> Tensor | None:
        name = (start, like.device)
        if name not in self._masks:
            visible = np.arange(start, self.columns) >= self.padding[: self.live, None, None, None]
            mask = None if visible.all() else additive(torch.from_numpy(visible).to(like.device), like.dtype)
            self._masks[name] = mask
        return self._masks[name]


class Prefill:
    """One forward pass that brings `cache` to hold `contexts`, computing only the tokens that it lacks."""

    def __init__(self, cache: Cache, contexts: Sequence[list[int]], room: int, device: torch.device) -> None:
        tree = Tree(contexts)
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

        cache.tokens = [list(context) for context in contexts]
        cache.live, cache.columns = len(contexts), max(map(len, contexts))
        cache.padding = np.array([cache.columns - len(context) for context in contexts])
        layout = np.zeros((cache.live, cache.columns + min(room, _GROWTH)), np.int64)
        for row, padding, path in zip(layout, cache.padding, tree.paths, strict=True):
            row[padding : cache.columns] = path

        self._cache, self._attention = cache, TreeAttention(tree, fresh, device)
        self._known_slots, self._known_columns = torch.from_numpy(slot_of[known]), torch.from_numpy(column_of[known])
        self._node_order = torch.from_numpy(np.argsort(np.concatenate([known, fresh])))
        self._layout = torch.from_numpy(layout)

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        nodes = torch.cat([key, value]).permute(2, 0, 1, 3).contiguous()  # [nodes, 2, heads, width]
        _, _, heads, width = nodes.shape
        kinds, head = torch.arange(2)[:, None], torch.arange(heads)
        # Each copy picks rows of `width` numbers from a flat table, which is the fastest gather that there is.
        old = self._cache.layers.pop(layer.index, None)
        if old is not None and len(self._known_slots):
            slots, columns = self._known_slots[:, None, None], self._known_columns[:, None, None]
            rows = ((kinds * old.shape[1] + slots) * heads + head) * old.shape[3] + columns
            known = F.embedding(rows.to(key.device), old.view(-1, width))
            nodes = torch.cat([known, nodes]).index_select(0, self._node_order.to(key.device))
        rows = (self._layout[:, None, :] * 2 + kinds[:, :, None, None]) * heads + head[:, None]
        self._cache.layers[layer.index] = F.embedding(rows.to(key.device), nodes.view(-1, width))
        keys, values = nodes.permute(1, 2, 0, 3)
        return self._attention(layer, query, keys[None], values[None])
