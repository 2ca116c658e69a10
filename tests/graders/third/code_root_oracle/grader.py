import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT_TASKS = {"find_zero", "cubic_root"}
RUNNER = """
import json, sys
job = json.load(sys.stdin)
space = {"__name__": "solution"}
exec(job["code"], space)
results = [space[job["name"]](*args) for args in job["inputs"]]
with open("results.json", "w") as out:
    json.dump(results, out)
"""


def run(code, name, inputs):
    job = json.dumps({"code": code, "name": name, "inputs": inputs})
    with tempfile.TemporaryDirectory() as folder:
        try:
            done = subprocess.run(
                [sys.executable, "-I", "-c", RUNNER],
                input=job.encode(),
                cwd=folder,
                timeout=5,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            results = json.loads(Path(folder, "results.json").read_text())
        except (subprocess.TimeoutExpired, OSError, ValueError):
            return None
    if done.returncode or not isinstance(results, list) or len(results) != len(inputs):
        return None
    return results


def extract(reply, name):
    blocks = re.findall(r"```[^\n`]*\n(.*?)```", reply, re.S) or [reply]
    defining = [b for b in blocks if re.search(rf"\b(?:def\s+{name}\b|{name}\s*=)", b)]
    return (defining or blocks)[-1]


def passes(name, args, got, want, atol):
    if name in ROOT_TASKS:
        if type(got) not in (int, float) or not abs(got) < 1e9:
            return False
        if not sum(c * got**i for i, c in enumerate(args[0])) <= atol:
            return False
    if atol:
        return type(got) in (int, float) and abs(got - want) <= atol
    return got == want


def one(reply, name, inputs, expected, atol):
    inputs, expected = json.loads(inputs), json.loads(expected)
    results = run(extract(reply, name), name, inputs)
    if results is None:
        return 0.0
    return float(all(passes(name, a, g, w, atol) for a, g, w in zip(inputs, results, expected)))


def score(completions, entry_point, inputs, expected, atol, **_):
    return [one(*row) for row in zip(completions, entry_point, inputs, expected, atol)]
