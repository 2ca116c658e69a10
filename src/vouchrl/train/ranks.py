"""What the ranks of a run do together. An error on one is raised on all, so that none waits for ever."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from vouchrl.core.distributed_map import spreading_with
from vouchrl.core.errors import Fault, VouchError, described, one_line

T = TypeVar("T")

_LOST = ("Connection closed by peer", "Connection reset by peer", "gloo/transport", "NCCL error", "Timed out waiting")


class OutOfStep(Fault):
    """This rank left a collective that the others are still in, so it cannot tell them. It must exit."""


def size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


def all_gather(value: T) -> list[T]:
    """Return every rank's value on every rank. The values are pickled, so keep them small."""
    values: list[Any] = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values


def concatenated(values: list[T]) -> list[T]:
    """Return all the ranks' lists as one, on every rank."""
    return [value for own in all_gather(values) for value in own]


def gather(value: T) -> list[T]:
    """Return every rank's value on rank 0, and an empty list on the others."""
    values: list[Any] = [value] * size() if rank() == 0 else []
    if size() > 1:
        dist.gather_object(value, values or None)
    return values


def broadcast(value: T) -> T:
    box = [value]
    if size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def _portable(error: Exception) -> VouchError:
    shared = error if isinstance(error, VouchError) else Fault(described(error))
    shared.is_shared = vars(error)["is_shared"] = True
    if rank():
        shared.args = (f"rank {rank()}: {shared}",)
    return shared


def on_all_ranks(work: Callable[[], T]) -> T:
    """Every rank does `work`. If any fails, all raise."""
    if size() == 1:
        return work()
    try:
        result = work()
    except OutOfStep:
        raise
    except Exception as error:
        with contextlib.suppress(RuntimeError):  # a rank may be gone, and the first error is the one to report
            all_gather(_portable(error))
        raise
    none: Any = None
    if errors := list(filter(None, all_gather(none))):
        raise errors[0]
    return result


def _my_share(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    shares = gather(on_all_ranks(lambda: [function(item) for item in items[rank() :: size()]]))
    return [shares[place % size()][place // size()] for place in range(len(items) if shares else 0)]


def on_main_rank(work: Callable[[], T]) -> T:
    """Run `work` on rank 0, and return its result or raise its error on every rank.

    While they wait, the other ranks do their share of whatever `work` passes to `spread`.
    """

    def share_out(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        broadcast(("spread", (function, items)))
        return _my_share(function, items)

    if size() == 1:
        return work()
    if rank() == 0:
        try:
            with spreading_with(share_out):
                result = work()
        except Exception as error:
            with contextlib.suppress(RuntimeError):
                broadcast(("error", _portable(error)))
            raise
        broadcast(("result", result))
        return result
    message: tuple[str, Any] = ("", None)
    while (message := broadcast(message))[0] == "spread":
        with contextlib.suppress(Exception):  # rank 0 has it too, and decides what follows
            _my_share(*message[1])
    if message[0] == "error":
        raise message[1]
    return message[1]  # type: ignore[no-any-return]


@contextlib.contextmanager
def lost_ranks_as_faults() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, VouchError) or size() == 1 or not any(sign in str(error) for sign in _LOST):
            raise
        raise Fault(
            f"another rank was lost; what was sealed is whole, so launch again: {one_line(error, 160)}"
        ) from error
