"""The few sizes that attention is padded to on an accelerator, whose libraries build and keep a plan for each shape."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

GRAIN = 128


def _step(size: int, least: int, steps: int) -> int:
    return max(least, (1 << size.bit_length()) // (2 * steps))


def length_above(length: int) -> int:
    """The next multiple of 128 up to 2,048, and from there the next of eight lengths in each doubling."""
    return length + -length % _step(length, GRAIN, 8)


def length_below(length: int) -> int:
    return length - length % _step(length, GRAIN, 8)


def rows_above(rows: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    return rows + -rows % _step(rows, 1, 2)


@contextmanager
def without_cudnn() -> Iterator[None]:
    """cuDNN's attention builds a graph for each new shape, which takes far longer than a decoding step."""
    was_on = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_on)
