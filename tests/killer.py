"""Trains a recipe once unbroken, and once through 30 SIGKILLs. Each launch is a fork, to save importing torch anew."""

import contextlib
import json
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

from vouchrl import train
from vouchrl.train.recipe import launch as _  # noqa: F401

STEPS, KILLS = 140, 30


def launch(out):
    if pid := os.fork():
        return pid
    try:
        settings = {"grpo.max_steps": STEPS, "grpo.steps_per_generation": 2, "grpo.save_total_limit": 3}
        train.run(sys.argv[1], out=out, set=settings, checkpoint_interval=3, no_audit=True)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def wait_for(condition, pid):
    while not condition():
        if os.waitpid(pid, os.WNOHANG)[0]:
            sys.exit("a launch ended before it could be killed")
        time.sleep(0.0005)


def last_launch():
    """The log's line about it. A launch that finds no checkpoint begins a new log."""
    with contextlib.suppress(FileNotFoundError):
        lines = Path("killed/log.jsonl").read_bytes().splitlines()
        return next((line for line in reversed(lines) if b'"passed_over"' in line), None)
    return None


def is_saving():
    return any(name.startswith("checkpoint-") for name in os.listdir("killed/.staging"))  # noqa: PTH208


if __name__ == "__main__":
    assert os.waitpid(launch("unbroken"), 0)[1] == 0
    luck, during_saves = random.Random(0), 0
    for kill in range(KILLS):
        before, pid = last_launch(), launch("killed")
        if kill == 0:
            wait_for(Path("killed/.staging").exists, pid)  # while the folder is being laid out
        elif kill % 6 == 1:
            time.sleep(luck.uniform(0, 0.3))  # while it starts up
        else:
            wait_for(lambda before=before: last_launch() not in (before, None), pid)
            if kill % 3 == 0:
                wait_for(is_saving, pid)
            else:
                steps = Path("killed/ledger/steps.jsonl")
                target = min(steps.read_bytes().count(b"\n") + luck.randrange(5), STEPS - 10)
                wait_for(lambda steps=steps, target=target: steps.read_bytes().count(b"\n") >= target, pid)
            time.sleep(luck.uniform(0, 0.02))
        os.kill(pid, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(pid, 0)[1])
        during_saves += is_saving()
    assert os.waitpid(launch("killed"), 0)[1] == 0
    Path("kills.json").write_text(json.dumps({"kills": KILLS, "during_saves": during_saves}))
