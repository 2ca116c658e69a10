"""What the evidence costs: its share of a run's time, and `verify`'s memory as the ledger grows."""

import argparse
import datetime
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from vouchrl.core.seeds import derive_seed, training_seed
from vouchrl.evidence.files import file_digest
from vouchrl.evidence.record import RECORD, read_record, write_record
from vouchrl.runs import layout
from vouchrl.runs.events import read_events
from vouchrl.runs.ledger import LedgerWriter, read_steps, write_part
from vouchrl.runs.plans import origin, read_plan


def share_of_time(run: Path) -> None:
    events = list(read_events(run))
    first, last = (datetime.datetime.fromisoformat(event["time"]) for event in (events[0], events[-1]))
    total = (last - first).total_seconds()
    parts = ("open_seconds", "ledger_seconds", "save_seconds", "seal_seconds")
    spent = {part: sum(event.get(part, 0) for event in events) for part in parts}
    print(", ".join(f"{part.removesuffix('_seconds')} {seconds:.2f} s" for part, seconds in spent.items()))
    print(f"together {sum(spent.values()) / total:.1%} of {total:.0f} s")


def lengthened(run: Path, out: Path, times: int) -> None:
    """A run without checkpoints whose ledger is that of `run`, over and over."""
    plan, facts = read_plan(run), read_record(run / RECORD).predicate
    shutil.copytree(run, out, ignore=shutil.ignore_patterns("checkpoint-*", layout.SEALS))
    steps, seed = list(read_steps(run, origin(plan))), plan["grpo"]["seed"]
    length = plan["grpo"]["max_steps"] = plan["bound"]["grpo.max_steps"] = times * len(steps)
    (out / layout.PLAN).write_text(json.dumps(plan))
    ledger = LedgerWriter(out, origin(plan))
    batches = sum(len(step.batches()) for step in steps)
    for turn in range(times):

        def renamed(name: str, turn: int = turn) -> str:
            batch, _, rest = name.partition("/")
            return f"{int(batch) + turn * batches}/{rest}"

        for step in steps:
            number = step.number + turn * len(steps)
            moved = [
                row | {"id": renamed(row["id"]), "batch": row["batch"] + turn * batches, "step": number}
                for row in step.episodes
            ]
            for row in moved:
                row["seed"] = derive_seed(derive_seed(seed, "train"), row["batch"], row["group"], row["sample"])
                row["task"] = row["reset"]["seed"] = training_seed(seed, row["batch"], row["group"])
            names = [list(map(renamed, names)) for names in step.line["micro_batches"]]
            ledger.append(
                step.line | {"step": number, "max_steps": length, "micro_batches": names}, [write_part(out, 0, moved)]
            )
    ends = {"step": times * len(steps), "ledger_head": ledger.head, "last_seal": file_digest(out / layout.PLAN)}
    write_record(out, "run", facts | ends | {"eval": None})


def peak_of_verify(run: Path) -> float:
    """In MiB."""
    with subprocess.Popen([sys.executable, "-m", "vouchrl", "verify", run], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{run} does not verify")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", type=Path, help="an unbroken run on a server; by default the demo is run")
    parser.add_argument("--lengthen", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.lengthen:  # in a process of its own, since a child's peak memory starts from its parent's
        lengthened(options.run, Path(options.lengthen[0]), int(options.lengthen[1]))
        sys.exit()
    with tempfile.TemporaryDirectory() as scratch:
        if (run := options.run) is None:
            subprocess.run([sys.executable, "-m", "vouchrl", "demo", "--out", run := Path(scratch, "demo")], check=True)
        share_of_time(run)
        peaks = []
        for times in (1, 10, 100):
            copy = Path(scratch, str(times))
            subprocess.run([sys.executable, __file__, run, "--lengthen", copy, str(times)], check=True)
            peaks.append(peak_of_verify(copy))
            size = (copy / layout.EPISODES).stat().st_size / 2**20
            print(f"ledger of {size:.1f} MiB: verify peaks at {peaks[-1]:.1f} MiB")
        print(f"a hundred times the ledger takes {peaks[-1] / peaks[0]:.2f}x the memory")
        for cores in (os.sched_getaffinity(0), {min(os.sched_getaffinity(0))}):
            os.sched_setaffinity(0, cores)
            began, _ = time.perf_counter(), peak_of_verify(copy)
            print(f"on {len(cores)} cores it reads that at {size / (time.perf_counter() - began):.0f} MiB/s")
