"""An all-reduce probe on torch.distributed: NCCL on GPUs, and gloo without. Every rank runs it, and rank 0 prints."""

import contextlib
import os
import socket
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TextIO

import torch
import torch.distributed as dist

from vouchrl.core.errors import one_line
from vouchrl.fabric import nodes, table_writer
from vouchrl.fabric.launcher import Sweep
from vouchrl.fabric.tables import Pair

_PATTERN = 251  # a prime, so that a misplaced chunk of a power of two shows


def _gathered(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class _Probe:
    def __init__(self, sweep: Sweep, say: Callable[[str], None]) -> None:
        self.sweep, self.say = sweep, say
        self.on_gpu = "nccl" in dist.get_backend()
        self.device = torch.device("cuda", torch.cuda.current_device()) if self.on_gpu else torch.device("cpu")
        name = torch.cuda.get_device_name() if self.on_gpu else "CPU"
        host = "_".join(socket.gethostname().split())
        found = _gathered((host, os.environ.get("GROUP_RANK", "0"), int(os.environ.get("LOCAL_RANK", "0")), name))
        sharing = Counter(host for host, _ in {place[:2] for place in found})  # containers may share a name
        self.devices = [
            (f"{host}/{node}" if sharing[host] > 1 else host, local, name) for host, node, local, name in found
        ]
        self.ranks_on: dict[str, list[int]] = {}
        for rank, (host, _, _) in enumerate(self.devices):
            self.ranks_on.setdefault(host, []).append(rank)

    def run(self) -> None:
        self.say(table_writer.heading(f"torch-{'nccl' if self.on_gpu else 'gloo'}", self.sweep, self.devices))
        everyone, failed = list(range(len(self.devices))), 0
        for size in (size // 4 * 4 for size in self.sweep.sizes):
            seconds, wrong = _combined(_gathered(self._timed(size, everyone, None)))
            self.say(table_writer.row(size, len(everyone), seconds, wrong))
            failed += bool(wrong)
        if len(self.ranks_on) > 2:
            screened = self._test_pairs("screen", nodes.screening_rounds(list(self.ranks_on)))
            self._test_pairs("confirm", nodes.confirming_rounds(screened))
        self.say(table_writer.footer(failed))

    def _test_pairs(self, stage: str, rounds: list[list[tuple[str, str]]]) -> list[Pair]:
        size, results = self.sweep.sizes[-1] // 4 * 4, []
        for pairs in rounds:
            members = [sorted(self.ranks_on[one] + self.ranks_on[other]) for one, other in pairs]
            groups = [dist.new_group(ranks) for ranks in members]  # every rank must take part in making each
            mine = None
            for ranks, group in zip(members, groups, strict=True):
                if dist.get_rank() in ranks:
                    mine = self._timed(size, ranks, group)
            measured = _gathered(mine)
            for names, ranks, group in zip(pairs, members, groups, strict=True):
                if dist.get_rank() in ranks:
                    dist.destroy_process_group(group)
                pair, line = table_writer.pair(stage, names, size, len(ranks), *_combined([measured[r] for r in ranks]))
                results.append(pair)
                self.say(line)
        return results

    def _timed(self, size: int, ranks: list[int], group: Any) -> tuple[float, int]:
        """This rank's seconds for one all-reduce, and how many values of a further one were wrong."""
        data = torch.zeros(size // 4, dtype=torch.float32, device=self.device)

        def reduce(values: torch.Tensor, times: int) -> None:
            for _ in range(times):
                dist.all_reduce(values, group=group)
            if self.on_gpu:
                torch.cuda.synchronize()

        reduce(data, self.sweep.warmups)
        reduce(data[:1], 1)  # a barrier
        start = time.perf_counter()
        reduce(data, self.sweep.iterations)
        seconds = (time.perf_counter() - start) / self.sweep.iterations

        # Small whole numbers, whose sums float32 holds exactly in any order.
        def pattern(scale: int, offset: int) -> torch.Tensor:
            period = torch.arange(_PATTERN, dtype=torch.float32, device=self.device) * scale + offset
            return period.repeat(len(data) // _PATTERN + 1)[: len(data)]

        data.copy_(pattern(1, dist.get_rank() % 97 + 1))
        reduce(data, 1)
        return seconds, int((data != pattern(len(ranks), sum(rank % 97 + 1 for rank in ranks))).sum())


def _combined(results: list[tuple[float, int]]) -> tuple[float, int]:
    """The mean time over ranks, as nccl-tests takes it, and all their wrong values."""
    return statistics.fmean(seconds for seconds, _ in results), sum(wrong for _, wrong in results)


@contextlib.contextmanager
def _process_group(timeout: float) -> Iterator[None]:
    if dist.is_initialized():
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", timeout=timedelta(seconds=timeout))
    try:
        yield
    finally:
        dist.destroy_process_group()


def measure(sweep: Sweep, timeout: float, output: TextIO | None) -> str | None:
    """Returns why it failed, if it did. `timeout` is for one collective, unless the ranks have met already."""

    def say(text: str) -> None:
        if output is not None:
            print(text, file=output, flush=True)

    try:
        with _process_group(timeout):
            for _ in range(sweep.repeats):
                _Probe(sweep, say).run()
    except (RuntimeError, ValueError) as error:
        say(f"Test failure torch.distributed:0 {one_line(error)}")
        return f"torch.distributed failed: {one_line(error, 200)}"
    return None


if __name__ == "__main__":
    is_first = os.environ["RANK"] == "0"
    sys.exit(measure(Sweep(*map(int, sys.argv[1:6])), float(sys.argv[6]), sys.stdout if is_first else None))
