"""How long whole commands take, beside an interpreter that does nothing. They take turns, and the median counts."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from vouchrl.fabric.self_test import checked_log

VOUCHRL = [sys.executable, "-m", "vouchrl"]
COMMANDS = {
    "python": [sys.executable, "-c", ""],
    "--help": [*VOUCHRL, "--help"],
    "probe": [*VOUCHRL, "probe", "--from-output", "nccl.log"],
    "verify": [*VOUCHRL, "verify", "probes/nccl"],
}

if __name__ == "__main__":
    seconds = {name: [] for name in COMMANDS}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "nccl.log").write_text(checked_log())
        for _ in range(15):
            for name, command in COMMANDS.items():
                start = time.perf_counter()
                subprocess.run(command, cwd=scratch, stdout=subprocess.DEVNULL, check=True)
                seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name}: {median:.2f} s, {median / medians['python']:.1f}x")
