"""The spans between checkpoints, and what a random sample of them shows."""

import itertools
import math
from pathlib import Path
from typing import Any, NamedTuple

from vouchrl.runs import layout
from vouchrl.runs.ledger import read_lines
from vouchrl.runs.plans import Plan, origin

_SHARES = (0.01, 0.1, 0.25, 0.5)


class Span(NamedTuple):
    first: int
    last: int


def spans_of(run: Path, plan: Plan, last: int) -> list[Span]:
    """Up to step `last`. Each ends at a checkpoint, except perhaps the last one."""
    ends = [
        origin(plan).step,
        *(step for step in layout.checkpoint_steps(run) if origin(plan).step < step < last),
        last,
    ]
    return [Span(before + 1, end) for before, end in itertools.pairwise(ends)]


def independent(run: Path, plan: Plan, spans: list[Span]) -> list[list[Span]]:
    """`spans` in the shortest chains that can each be replayed alone, from the checkpoint before its first step.

    That checkpoint needs an optimiser state, and must not lie inside a batch, which earlier weights sampled.
    """
    firsts, fresh, newest = {span.first for span in spans}, set(), -1
    for line, _ in read_lines(run, origin(plan)):
        batches = [int(name.partition("/")[0]) for names in line["micro_batches"] for name in names]
        fresh |= {line["step"]} & firsts if min(batches) > newest else set()
        newest = max(batches)
    chains: list[list[Span]] = []
    for span in spans:
        has_optimizer = (run / layout.checkpoint_name(span.first - 1) / "optimizer.pt").is_file()
        if not chains or (span.first in fresh and has_optimizer and not plan["grpo"]["use_adaptive_entropy"]):
            chains.append([])
        chains[-1].append(span)
    return chains


def chances(drawn: int, total: int) -> list[dict[str, Any]]:
    """For several numbers of forged spans, the chance that a draw without replacement takes at least one."""
    counts = sorted({1, *(math.ceil(share * total) for share in _SHARES)})
    return [
        {
            "forged": count,
            "share": count / total,
            "caught": 1 - math.comb(total - count, drawn) / math.comb(total, drawn),
        }
        for count in counts
    ]
