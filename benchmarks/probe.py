"""Time and peak memory of `vouchrl probe --from-output` on a short debug log and on one of 500 MB."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from vouchrl.fabric.self_test import checked_log

DEBUG = (
    "node1:4100:4161 [0] NCCL INFO AllReduce: opCount {0:x} sendbuff 0x7f1d{0:08x} count 16 datatype 7 op 0 root 0\n"
)


def measure(folder: Path, megabytes: int) -> tuple[float, float]:
    before, middle, after = checked_log().partition("    -1")
    with (folder / "debug.log").open("w") as file:
        file.write(before + middle)
        while file.tell() < megabytes * 10**6:
            file.writelines(map(DEBUG.format, range(10_000)))
        file.write(after)
    command = [sys.executable, "-m", "vouchrl", "probe", "--from-output", "debug.log", "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as process:
        result = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    assert (result["verdict"], result["headline"]["busbw_GBps"]) == ("pass", 175)
    return time.perf_counter() - start, usage.ru_maxrss / 1024


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for size in (5, 500):
            print("{} MB: {:.1f} s, {:.0f} MiB at the peak".format(size, *measure(Path(scratch), size)))
