import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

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


def same(got, want):
    if got == want:
        return True
    if not (isinstance(got, list) and isinstance(want, list) and len(got) == len(want)):
        return False
    if any(type(item) not in (int, float) for item in got + want):
        return False
    try:
        return all(abs(float(g) - float(w)) <= 1e-8 + 1e-5 * abs(float(w)) for g, w in zip(got, want))
    except OverflowError:
        return False


def one(reply, tests):
    tests = json.loads(tests)
    results = run(extract(reply, tests["fn_name"]), tests["fn_name"], tests["inputs"])
    return float(results is not None and all(map(same, results, tests["outputs"])))


def score(completions, unit_tests, **_):
    return [one(reply, tests) for reply, tests in zip(completions, unit_tests)]
