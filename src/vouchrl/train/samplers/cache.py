"""The sampler's keys and values: filled from a prefix tree, grown a token at a time, and reused by the next turn."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vouchrl.train.fast.attention import Layer, additive, attend
from vouchrl.train.fast.shapes import GRAIN, length_above
from vouchrl.train.fast.tree import Indices, common_prefix
from vouchrl.train.samplers.stems import Stems

GROWTH = 128  # columns added at a time, so that a generous token limit costs no memory until it is used


class Cache:
    """Keys and values for a batch of sequences, one [2, slots, heads, columns, width] tensor a layer.

    Sequences are padded on the left, so that all write their next token to the same column. Those still being
    sampled hold the first `live` slots, so that attention reads them without a copy. If it `may_share`, a slot's tensor
    has only the tokens that follow its stem.
    """

    def __init__(self, device: torch.device, may_share: bool = False) -> None:
        self.device, self._may_share = device, may_share
        self.stems: Stems | None = None
        self.layers: dict[int, Tensor] = {}
        self.tokens: list[list[int]] = []
        """For each slot, the tokens whose keys and values it holds."""
        self.padding: Indices = np.empty(0, np.int64)
        self.live = 0
        self.columns = 0
        self._padding = torch.empty(0)  # on the device
        self._masks: dict[tuple[int, torch.device], Tensor | None] = {}
        self._stem_masks: dict[int | None, Tensor | None] = {}

    @property
    def stem_lengths(self) -> Indices:
        return self.stems.lengths[self.stems.of_slot] if self.stems else np.zeros(len(self.tokens), np.int64)

    def lay_out(self, contexts: Sequence[list[int]]) -> None:
        """Give each context a slot. `Prefill` fills them."""
        self.tokens = [list(context) for context in contexts]
        self.stems = Stems.of(contexts) if self._may_share else None
        lengths = np.array(list(map(len, contexts))) - self.stem_lengths
        self.live, self.columns = len(contexts), int(lengths.max())
        self.padding = self.columns - lengths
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
            if self.stems:
                self.stems.swap(holes + movers, movers + holes)
        for hole, mover in zip(holes, movers, strict=True):
            self.tokens[hole], self.tokens[mover] = self.tokens[mover], self.tokens[hole]
            former[hole] = mover
        self.live = live
        return former

    def advance(self) -> Tensor:
        """Make room for one more token in each live slot. Returns their positions."""
        self.columns += 1
        self._masks.clear()
        self._stem_masks.clear()
        own = self.columns - 1 - self._padding[: self.live]
        return own + torch.from_numpy(self.stem_lengths[: self.live]) if self.stems else own

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attention for one new token in each live slot."""
        first = max(self.columns - layer.window, 0) if layer.window is not None else 0
        start, end, store = first, self.columns, self.layers[layer.index]
        if self.device.type != "cpu":
            start -= start % GRAIN
            end = start + length_above(end - start)
        if store.shape[3] < end:
            store = self.layers[layer.index] = F.pad(store, (0, 0, 0, max(end - store.shape[3], GROWTH)))
        keys, values = store[:, : self.live, :, start:end]
        keys[:, :, self.columns - 1 - start] = key[0].transpose(0, 1)
        values[:, :, self.columns - 1 - start] = value[0].transpose(0, 1)
        # The query heads that share a key head stand in for tokens, so that each key is read once.
        grouped = query[0].transpose(0, 1).reshape(self.live, key.shape[1], -1, query.shape[3])
        mask = self._mask(first, range(start, end), query)
        if self.stems:
            output = self.stems.attend(layer, grouped, keys, values, [self._stem_mask(self.stems, layer, query), mask])
        else:
            output = attend(layer, grouped, keys, values, mask)
        return output.reshape(1, self.live, query.shape[1], -1)

    def _stem_mask(self, stems: Stems, layer: Layer, like: Tensor) -> Tensor | None:
        if layer.window not in self._stem_masks:
            lengths = (self.columns - self.padding + self.stem_lengths)[: self.live]
            self._stem_masks[layer.window] = stems.mask(lengths - (layer.window or lengths), like)
        return self._stem_masks[layer.window]

    def _mask(self, first: int, read: range, like: Tensor) -> Tensor | None:
        """Of the columns that are `read`, a slot sees its own from `first` on."""
        if (name := (first, like.device)) not in self._masks:
            self._masks[name] = None
            if self.device.type != "cpu" or self.padding[: self.live].max() > first:
                columns = torch.arange(read.start, read.stop, device=self.device)
                visible = columns >= self._padding[: self.live, None, None, None].clamp(min=first)
                self._masks[name] = additive(visible & (columns < self.columns), like.dtype).to(like.device)
        return self._masks[name]
