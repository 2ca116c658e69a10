"""Attention over a prefix tree, block by block. No mask grows with the square of a long sequence."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from vouchrl.train.fast.attention import Layer, additive, attend
from vouchrl.train.fast.gather import Gather
from vouchrl.train.fast.shapes import length_above, length_below
from vouchrl.train.fast.tree import Block, Indices, Tree

# A block's span, the length from which a branch stays whole, and that from which it has blocks of its own. The CPU's
# kernel computes all masked pairs within 512 keys and costs little to call, so it gets small blocks. An accelerator is
# the other way round. Flash attention takes no mask, and any number of chains in one call.
_CPU_BLOCKS = (128, 640, 2048)
_ACCELERATOR_BLOCKS = (1024, 0, 2048)
_FLASH_BLOCKS = (1, 0, 0)
_PIECE = 512  # queries of a chain that attend at a time, where the kernel cannot leave out masked pairs itself


class TreeAttention:
    """Each of `queries` attends to itself and its ancestors. Keys and values cover every node of the tree.

    The nodes in `prompts` get blocks that follow from their own prompt alone, so they round alike in any tree.
    """

    def __init__(self, tree: Tree, queries: Indices, device: torch.device, prompts: Indices | None = None) -> None:
        self.tree, self._device, self._stretches = tree, device, [queries]
        if prompts is not None:
            self._stretches = list(_stretches(tree, queries, np.isin(queries, prompts)))
        self._is_padded = device.type != "cpu"
        self._sizes = _ACCELERATOR_BLOCKS if self._is_padded else _CPU_BLOCKS
        self._cuts: dict[bool, _Cut] = {}
        self._masks: dict[tuple[Any, ...], Tensor] = {}

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if (is_flash := layer.flash is not None) not in self._cuts:
            sizes = _FLASH_BLOCKS if is_flash else self._sizes
            blocks = [block for stretch in self._stretches for block in self.tree.blocks(stretch, *sizes)]
            self._cuts[is_flash] = _Cut(blocks, self._device)
        cut = self._cuts[is_flash]
        # Tokens are the outer axis in memory, so gathering and splitting along it moves whole rows.
        keys, values = (cut.gather(x[0].transpose(0, 1)) for x in (key, value))
        if layer.flash is not None:
            return layer.flash(query, *(x.transpose(0, 1)[None] for x in (keys, values)), None, **cut.bounds)[0]
        queries = query[0].transpose(0, 1).split(cut.query_counts)
        parts = zip(cut.blocks, queries, keys.split(cut.key_counts), values.split(cut.key_counts), strict=True)
        outputs = [
            self._attend_block(block, layer, *(x.transpose(0, 1)[None] for x in part)).transpose(1, 2)
            for block, *part in parts
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def _attend_block(self, block: Block, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        count, length, (_, whole_from, alone_from) = len(block.queries), len(block.keys), self._sizes
        window = layer.window if layer.window is not None and layer.window < length else None
        is_causal, ancestors = window is None and layer.is_fused, length - count
        # Blank queries in the ancestors' places make a chain the causal kernel's square case, which needs no mask.
        # They cost work, which on the CPU pays only for a branch that is long enough to stay whole.
        is_square = is_causal and ancestors <= (count if length >= whole_from else 0)
        if not block.is_chain or not (self._is_padded or is_square or length >= alone_from):
            return self._under_mask(block, window, layer, query, key, value)
        offset = length_below(ancestors) if self._is_padded else 0 if is_square else ancestors
        before = ancestors - offset
        after = length_above(before + count) - before - count if self._is_padded else 0
        query, key, value = _padded(query, before, after), _padded(key, 0, after), _padded(value, 0, after)
        if is_causal and not offset:
            output = attend(layer, query, key, value, None, causal=True)
        elif is_causal and self._is_padded:
            output = attend(layer, query, key, value, _lower_right(query.shape[2], key.shape[2]))
        else:
            output = self._in_pieces(window, layer, query, key, value)
        return output[:, :, before : before + count]

    def _under_mask(
        self, block: Block, window: int | None, layer: Layer, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """For short branches. A padding query sees what the last real one does, and no query sees a padding key."""
        rows, columns = (length_above(len(x)) - len(x) if self._is_padded else 0 for x in (block.queries, block.keys))
        if (name := (id(block), window, query.device)) not in self._masks:
            visible = self.tree.visible(block, window)
            if self._is_padded:
                visible = np.pad(np.pad(visible, ((0, rows), (0, 0)), "edge"), ((0, 0), (0, columns)))
            self._masks[name] = additive(torch.from_numpy(visible).to(query.device), query.dtype)
        padded = _padded(query, 0, rows), _padded(key, 0, columns), _padded(value, 0, columns)
        return attend(layer, *padded, self._masks[name])[:, :, : len(block.queries)]

    def _in_pieces(self, window: int | None, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """A chain, a few queries at a time, each piece with the keys that it can reach."""
        reach = length_above(window or key.shape[2])
        band, end, outputs = self._band(window, reach, layer, query), key.shape[2] - query.shape[2], []
        for piece in query.split(_PIECE, 2):
            start, end = max(end - reach, 0), end + piece.shape[2]
            mask = band[: piece.shape[2], start - end :]
            outputs.append(attend(layer, piece.flip(2), key[:, :, start:end], value[:, :, start:end], mask).flip(2))
        return torch.cat(outputs, 2)

    def _band(self, window: int | None, reach: int, layer: Layer, like: Tensor) -> Tensor:
        """The mask of a piece whose queries are in reverse order.

        In that order each row is the one above it moved by one place, so all the rows are views of one vector.
        """
        if (name := (window, reach, layer.is_fused, like.device)) not in self._masks:
            width = reach + _PIECE
            distance = torch.arange(width - 1, -_PIECE, -1, device=like.device)
            band = additive((distance >= 0) & (distance < (window or width)), like.dtype).unfold(0, width, 1)
            # An accelerator's kernel wants aligned rows. It gets here only with a window, which bounds the copy.
            self._masks[name] = band.contiguous() if self._is_padded and layer.is_fused else band
        return self._masks[name]


class _Cut:
    """A pass's blocks, with all that its layers need of them already on the device."""

    def __init__(self, blocks: list[Block], device: torch.device) -> None:
        self.blocks, self.gather = blocks, Gather(np.concatenate([block.keys for block in blocks]), device)
        self.query_counts = [len(block.queries) for block in blocks]
        self.key_counts = [len(block.keys) for block in blocks]
        ends = np.cumsum([[0, *self.query_counts], [0, *self.key_counts]], 1, np.int32)
        self.bounds = {
            **dict(zip(("cu_seq_lens_q", "cu_seq_lens_k"), torch.from_numpy(ends).to(device), strict=True)),
            "max_length_q": max(self.query_counts),
            "max_length_k": max(self.key_counts),
        }
        """The keywords with which flash attention takes the blocks as sequences of varying length."""


def _stretches(tree: Tree, queries: Indices, in_prompt: NDArray[np.bool_]) -> Iterator[Indices]:
    """Cut `queries` where a prompt begins or ends, and a short prompt at fixed positions too."""
    span, whole_from, _ = _CPU_BLOCKS
    is_fork = in_prompt[1:] & (tree.ends[queries[:-1]] <= queries[1:])
    for places in np.split(np.arange(len(queries)), np.flatnonzero(is_fork | np.diff(in_prompt)) + 1):
        positions = tree.positions[own := queries[places]]
        is_cut = in_prompt[places[0]] and positions[-1] + 1 < whole_from
        yield from np.split(own, np.flatnonzero(positions[1:] % span == 0) + 1) if is_cut else [own]


def _padded(tokens: Tensor, before: int, after: int) -> Tensor:
    return F.pad(tokens, (0, 0, before, after)) if before or after else tokens


def _lower_right(queries: int, keys: int) -> Tensor:
    """torch's name for a causal mask that ends at the last key. Its flash and efficient kernels build none for it."""
    # Its own constructor allocates a tensor of these sizes, and raises within selective activation checkpointing.
    bias = Tensor._make_subclass(CausalBias, torch.empty(0))
    bias.variant, bias.seq_len_q, bias.seq_len_kv = CausalVariant.LOWER_RIGHT, queries, keys
    return bias
