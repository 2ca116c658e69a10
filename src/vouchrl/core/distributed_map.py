"""A `map` that the ranks of a run can share, so that no single rank has to read every shard."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

Mapper = Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]]

_mapper: ContextVar[Mapper] = ContextVar("mapper", default=map)


def spread(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply `function` to each item. It may run on other hosts, so it must be importable and paths must be absolute."""
    return list(_mapper.get()(function, list(items)))


@contextmanager
def spreading_with(mapper: Mapper) -> Iterator[None]:
    token = _mapper.set(mapper)
    try:
        yield
    finally:
        _mapper.reset(token)


def launched_rank() -> int:
    """This process's rank, as torchrun or accelerate set it."""
    rank = os.environ.get("RANK", "") if "WORLD_SIZE" in os.environ else ""
    return int(rank) if rank.isdecimal() else 0
