"""Products over a batch's prompts, kept from sampling for the loss.

A product is used again only for rows that equal its input bit for bit, and the packed kernel gives a row the same
result whatever other rows it has. So reuse changes no result, and a resume or a replay needs nothing that was kept.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from vouchrl.train.fast.tree import Tree

Product = Callable[[Tensor], Tensor]

MOST_BYTES = 2**30
_LEAST_SHARE = 0.2  # of a pass; a smaller part does not repay its memory and the copying

_store = ContextVar["PromptStore | None"]("store", default=None)
_pass = ContextVar[Callable[[Product, Tensor], Tensor] | None]("pass", default=None)


def computed_once(product: Product, rows: Tensor) -> Tensor:
    within = _pass.get()
    return product(rows) if within is None else within(product, rows)


def is_kept() -> bool:
    """Whether what `computed_once` returns may be in a store, and so must not be changed in place."""
    return _pass.get() is not None


@contextlib.contextmanager
def _setting(variable: ContextVar, value: object) -> Iterator[None]:  # type: ignore[type-arg]
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class PromptStore:
    """One trainer's products, from the first prefill of a batch until its update."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._tree: Tree | None = None
        self._kept: dict[Product, tuple[Tensor, Tensor]] = {}
        self._room, self._unused = MOST_BYTES, 0

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        """Within the block, `keeping` and `reusing` act on this store."""
        return _setting(_store, self)

    def keeping(self, tree: Tree) -> Callable[[Product, Tensor], Tensor] | None:
        def keep(product: Product, rows: Tensor) -> Tensor:
            output = product(rows)
            if len(rows) == len(tree) and (size := rows.nbytes + output.nbytes) <= self._room:
                self._kept[product], self._room = (rows, output), self._room - size
            return output

        if self._tree is not None:
            return None
        self._tree, self._unused = tree, len(tree)
        return keep

    def reusing(self, tree: Tree, prompt_lengths: list[int]) -> Callable[[Product, Tensor], Tensor] | None:
        def reuse(product: Product, rows: Tensor) -> Tensor:
            kept = self._kept.get(product) if self._unused > 0 else self._kept.pop(product, None)
            same = [run for run in runs if kept and len(rows) == len(tree) and rows[run[0]].equal(kept[0][run[1]])]
            if not (kept and same):
                return product(rows)
            starts, ends = [0, *(here.stop for here, _ in same)], [*(here.start for here, _ in same), len(rows)]
            others = [rows[start:end] for start, end in zip(starts, ends, strict=True)]
            fresh = (product(rest) if len(rest := torch.cat(others)) else kept[1][:0]).split(list(map(len, others)))
            pairs = ((kept[1][there], later) for (_, there), later in zip(same, fresh[1:], strict=True))
            return torch.cat([fresh[0], *(part for pair in pairs for part in pair)])

        if self._tree is None or not self._kept:
            return None
        runs = _shared_runs(tree, prompt_lengths, self._tree)
        if 0 < (shared := sum(here.stop - here.start for here, _ in runs)) < _LEAST_SHARE * len(tree):
            self._kept.clear()
        self._unused -= shared
        return reuse


def _shared_runs(tree: Tree, prompt_lengths: list[int], prompts: Tree) -> list[tuple[slice, slice]]:
    """Stretches of `tree`'s nodes, each with the same nodes of `prompts`."""
    paths, source = {prompts.tokens[path].tobytes(): path for path in prompts.paths}, np.full(len(tree), -1)
    for path, length in zip(tree.paths, prompt_lengths, strict=True):
        source[path[:length]] = paths.get(tree.tokens[path[:length]].tobytes(), source[path[:length]])
    known = np.flatnonzero(source >= 0)
    parts = np.split(known, np.flatnonzero((np.diff(known) != 1) | (np.diff(source[known]) != 1)) + 1)
    return [(slice(p[0], p[-1] + 1), slice(source[p[0]], source[p[-1]] + 1)) for p in parts if len(p)]


def keeping(tree: Tree | None) -> contextlib.AbstractContextManager[None]:
    """For a prefill of all of `tree`."""
    store = _store.get()
    return _setting(_pass, store.keeping(tree) if store and tree else None)


def reusing(tree: Tree, prompt_lengths: list[int]) -> contextlib.AbstractContextManager[None]:
    """For the loss's pass over `tree`, whose sequences begin with prompts of these lengths."""
    store = _store.get()
    return _setting(_pass, store and store.reusing(tree, prompt_lengths))
