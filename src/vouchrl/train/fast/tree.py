"""A batch of token sequences as a prefix tree, laid out in one row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading tokens the two sequences share."""
    for count, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return count
    return min(len(first), len(second))


@dataclass(frozen=True)
class Block:
    """Nodes that attend together, and every node that one of them can see."""

    queries: Indices
    keys: Indices
    is_chain: bool
    """The keys are one sequence and the queries are its tail, so plain causal attention fits."""


class Tree:
    """The distinct prefixes of `sequences`, one node each, in depth-first order.

    In that order node `j` is node `i` or one of its ancestors exactly when `j <= i < ends[j]`.
    """

    def __init__(self, sequences: Sequence[list[int]]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        paths: dict[int, Indices] = {}
        self._branches: list[tuple[int, Indices]] = []  # where each branch starts, and the path to its tip
        previous: list[int] = []
        path = np.empty(0, dtype=np.int64)
        for row in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence, start = sequences[row], len(tokens)
            shared = common_prefix(previous, sequence)
            tokens += sequence[shared:]
            positions += range(shared, len(sequence))
            path = paths[row] = np.concatenate([path[:shared], np.arange(start, len(tokens))])
            if len(tokens) > start:
                self._branches.append((start, path))
            previous = sequence

        self.tokens: Indices = np.array(tokens, dtype=np.int64)
        self.positions: Indices = np.array(positions, dtype=np.int64)
        self.paths = [paths[row] for row in range(len(sequences))]
        """For each sequence, the node of each of its tokens."""
        self.ends: Indices = np.zeros(len(tokens), dtype=np.int64)
        for _, path in self._branches:
            self.ends[path] = path[-1] + 1

    def __len__(self) -> int:
        return len(self.tokens)

    def blocks(self, queries: Indices, span: int, whole_from: int, alone_from: int) -> Iterator[Block]:
        """Cut the ascending `queries` into blocks that reach over about `span` nodes, which bounds the masked pairs.

        A branch whose sequence has `whole_from` tokens or more stays whole, so that its keys are gathered only once.
        From `alone_from` tokens it shares no block with another, so all its blocks are chains.
        """
        group: list[tuple[Indices, Indices]] = []
        for start, path in self._branches:
            low, high = np.searchsorted(queries, [start, path[-1] + 1])
            if low == high:
                continue
            own = queries[low:high]
            if len(path) >= alone_from:
                yield from [_block(group)] if group else []
                yield from (_block([(run, path)]) for run in np.split(own, np.flatnonzero(np.diff(own) > 1) + 1))
                group = []
                continue
            for members in np.array_split(own, 1 if len(path) >= whole_from else -(-len(own) // span)):
                if group and members[-1] - group[0][0][0] >= span:
                    yield _block(group)
                    group = []
                group.append((members, path))
        if group:
            yield _block(group)

    def visible(self, block: Block, window: int | None) -> NDArray[np.bool_]:
        """Which of the block's keys each of its queries attends to, under an optional sliding window."""
        queries, keys = block.queries[:, None], block.keys[None, :]
        mask = (keys <= queries) & (queries < self.ends[keys])
        if window is not None:
            mask &= self.positions[keys] > self.positions[queries] - window
        return mask


def _block(group: list[tuple[Indices, Indices]]) -> Block:
    queries = np.concatenate([members for members, _ in group])
    first, last, path = queries[0], queries[-1], group[0][1]
    keys = np.concatenate([path[path < first], np.arange(first, last + 1)])
    return Block(queries, keys, is_chain=group[-1][1] is path and len(queries) == last + 1 - first)
