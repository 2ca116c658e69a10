"""Grades on a real Ray cluster while its workers are killed, and prints what it saw."""

import json
import os
import signal
from contextlib import closing
from pathlib import Path

import psutil
import ray_cluster
import recipes
import unruly

from vouchrl import Fault
from vouchrl.core import retry
from vouchrl.grading.opening import open_function
from vouchrl.lean import RayVerifier, Verifier, bank, toolchain

GRADER = """
import os, signal, time
from pathlib import Path
from helper import value

def score(prompts, completions, log_extra, **_):
    time.sleep(0.05)
    with Path({here!r}, "nodes").open("a") as file:
        print(os.environ.get("RAY_RAYLET_PID"), file=file)
    if "fatal" in completions or ("kill" in completions and (mark := Path({here!r}, "armed")).exists()):
        "fatal" in completions or mark.unlink()
        os.kill(os.getppid(), signal.SIGKILL)  # the actor
        time.sleep(60)
    log_extra("seen", completions)
    return [value(text) / prompts.count(prompt) for prompt, text in zip(prompts, completions)]
"""


def graded(grader, completions):
    logged = []
    prompts = [f"task {place // 4}" for place in range(len(completions))]
    return [grader(prompts=prompts, completions=completions, log_extra=lambda _, seen: logged.extend(seen)), logged]


def kill_an_actor():
    actors = [one for one in psutil.Process().children(recursive=True) if "ray::_Host" in " ".join(one.cmdline())]
    os.kill(actors[0].pid, signal.SIGKILL)


def main(cluster):
    seen, faults = {}, []
    Path("grader.py").write_text(GRADER.format(here=str(Path.cwd())))
    Path("helper.py").write_text("value = len\n")
    batch = ["kill" if place == 13 else "x" * place for place in range(32)]
    with closing(open_function("grader.py:score", workers=2)) as local:
        seen["local"] = graded(local, batch)
    with retry.watching(faults.append):
        with closing(open_function("grader.py:score", workers=2, ray=cluster.address)) as remote:
            Path("helper.py").write_text("value = hash\n")  # a new worker now finds other files, and needs the copies
            Path("armed").touch()
            seen["ray"], seen["faults"] = graded(remote, batch), len(faults)
            try:
                seen["fatal"] = graded(remote, ["fatal"])
            except Fault as fault:
                seen["fatal"] = str(fault)
        seen["nodes"] = len(set(Path("nodes").read_text().split()) - {"None"})
        if toolchain.installed("lean4"):
            pairs = [*bank.groups_of_proofs(6, 4), ("theorem t : 1 = 2 := by sorry", "sorry")]
            with Verifier(workers=1) as verifier:
                seen["lean"] = [[v.outcome, v.reasons] for v in verifier.check_all(pairs)]
            with RayVerifier(cluster.address, workers=2) as verifier:
                count, before = iter(range(len(pairs))), len(faults)
                verdicts = verifier.check_all(pairs, lambda: next(count) == 3 and kill_an_actor())
                verdicts += verifier.check_all(pairs)
            seen["lean on ray"], seen["lean faults"] = [[v.outcome, v.reasons] for v in verdicts], len(faults) - before
    seen["unruly"] = unruly.check_pool(20, workers=2, ray=cluster.address)
    settings = {"env.workers": 2, "env.ray": cluster.address, "env.reward": ["rewards.py:varied", "rewards.py:logs"]}
    seen["run"] = recipes.run(recipes.write(), out="run", set=settings)["weights_sha256"]
    Path("seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    with ray_cluster.two_nodes() as nodes:
        main(nodes)
