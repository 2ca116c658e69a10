"""Putting groups back together after TRL has shuffled their episodes over a step's micro-batches."""

import math
from typing import Any

from torch import Tensor

Batch = dict[str, Any]


def regrouped(micro_batches: list[Batch], whole: Batch, accumulation_steps: int) -> list[Batch]:
    """`micro_batches`, which were cut from `whole`, with each optimiser step's episodes in their first order.

    Optimiser steps begin only at multiples of `span` micro-batches, so no episode changes step.
    """
    span = math.gcd(len(micro_batches), accumulation_steps)
    row_of = {id(episode): row for row, episode in enumerate(whole["episodes"])}
    size, result = len(micro_batches[0]["episodes"]), []
    for first in range(0, len(micro_batches), span):
        rows = sorted(row_of[id(e)] for batch in micro_batches[first : first + span] for e in batch["episodes"])
        result += [_select(whole, rows[start : start + size]) for start in range(0, len(rows), size)]
    return result


def _select(batch: Batch, rows: list[int]) -> Batch:
    def pick(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value[rows] if value.ndim else value
        return [value[row] for row in rows] if isinstance(value, list) else value

    return {name: pick(value) for name, value in batch.items()}
