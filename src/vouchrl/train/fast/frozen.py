"""Frozen float32 weights, packed in 16 bits for the CPU.

Most models are released in 16 bits, so under LoRA their frozen weights lose nothing in that form. Products are still
computed in float32. A decoding step then reads half the bytes, and layers that take the same input are one product.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vouchrl.train.fast.reuse import computed_once

_ROUNDING = 2.0**-24
_ROWS_AT_A_TIME = 120  # in FBGEMM, whose kernel this is

_packs = weakref.WeakKeyDictionary[nn.Module, dict[int, "Pack"]]()  # by the first of the layers, and their number


class Pack:
    """Some layers' weights, side by side. `stamp` tells whether they have changed since."""

    def __init__(self, weights: list[Tensor], stamp: list[int]) -> None:
        self.weights, self.stamp, self.sizes = weights, stamp, [len(weight) for weight in weights]
        self._packed = torch.ops.quantized.linear_prepack_fp16(torch.cat(weights), None)

    def _product(self, rows: Tensor) -> Tensor:
        if spare := _spare_rows()[len(rows) % _ROWS_AT_A_TIME]:
            return _multiply(F.pad(rows, (0, 0, 0, spare)), self._packed)[:-spare]
        return _multiply(rows, self._packed)

    def __call__(self, rows: Tensor) -> Sequence[Tensor]:
        """Each layer's product with [tokens, features], without its bias."""
        if rows.requires_grad:
            return _Product.apply(rows, self)  # type: ignore[no-untyped-call, no-any-return]
        return computed_once(self._product, rows).split_with_sizes(self.sizes, 1)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, pack: Pack) -> tuple[Tensor, ...]:
        context.weights = pack.weights
        return tuple(pack(rows.detach()))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total = gradients[0] @ context.weights[0]
        for gradient, weight in zip(gradients[1:], context.weights[1:], strict=True):
            total.addmm_(gradient, weight)
        return total, None


def pack_of(layers: Sequence[nn.Linear]) -> Pack | None:
    """None unless all of `layers` can be packed. A pack is made once, and again only if a weight has changed."""
    weights = [layer.weight.detach() for layer in layers]
    is_frozen = not any(weight.requires_grad for layer in layers for weight in layer.parameters())
    is_plain = all(w.is_cpu and w.dtype == torch.float32 and w.is_contiguous() for w in weights)
    pack = _packs.get(layers[0], {}).pop(len(layers), None)
    if not (is_frozen and is_plain and _has_kernel()) or torch.is_autocast_enabled("cpu"):
        return None
    if pack is None and not _fits(weights[0][:1]):
        return None
    # Writing to `.data`, as merging an adapter does, leaves no other trace than the weight's bits.
    stamp = [part for w in weights for part in (w.data_ptr(), int(w.view(torch.int32).sum(dtype=torch.int32)))]
    if pack is None or pack.stamp != stamp:
        if not all(_fits(part) for weight in weights for part in weight.split(4096)):
            return None
        pack = Pack(weights, stamp)
    _packs.setdefault(layers[0], {})[len(layers)] = pack
    return pack


def drop_packs(model: nn.Module) -> None:
    for layer in model.modules():
        _packs.pop(layer, None)


def _fits(weight: Tensor) -> bool:
    """Whether float16 changes `weight` by less than float32's own rounding would."""
    return bool((weight.half() - weight).norm() <= _ROUNDING * weight.norm())


def _has_kernel() -> bool:
    is_x86 = torch.backends.quantized.engine in ("x86", "fbgemm") and torch.cpu.get_capabilities().get("avx2", False)
    return bool(is_x86 and hasattr(torch.ops.quantized, "linear_dynamic_fp16") and _spare_rows())


def _multiply(rows: Tensor, packed: Any) -> Tensor:
    product: Tensor = torch.ops.quantized.linear_dynamic_fp16.op(rows, packed)  # without a slow wrapper for tracing
    return product


@functools.cache
def _spare_rows() -> list[int]:
    """For each number of rows, how many to add so that no row's result depends on its place. Empty if none will do.

    The kernel adds in another order for one or two rows that are left over. Which counts leave any depends on the CPU.
    """
    most, luck = _ROWS_AT_A_TIME, torch.Generator().manual_seed(0)
    rows, weight = (torch.randn(count, 600, generator=luck, dtype=torch.float32) for count in (3 * most, 40))
    packed = torch.ops.quantized.linear_prepack_fp16(weight.half().float(), None)
    whole = _multiply(rows, packed)

    def is_even(count: int) -> bool:
        return all(_multiply(rows[1 : 1 + n], packed).equal(whole[1 : 1 + n]) for n in (count, count + most))

    even = list(filter(is_even, range(1, most + 1)))
    return [min(n - count for n in even if n >= count) for count in (most, *range(1, most))] if most in even else []
