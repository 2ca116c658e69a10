import json
import re
import subprocess
import sys
import tempfile

WRAPPER = """
import contextlib, io, json, sys, traceback
job = json.load(sys.stdin)
try:
    space = {"__name__": "solution"}
    with contextlib.redirect_stdout(io.StringIO()):
        exec(job["code"], space)
        result = space[job["name"]](*[json.loads(line) for line in job["input"].splitlines()])
    print(result if isinstance(result, str) else json.dumps(result))
except Exception:
    traceback.print_exc()
"""


def extract(reply, name):
    blocks = re.findall(r"```[^\n`]*\n(.*?)```", reply, re.S) or [reply]
    defining = [b for b in blocks if re.search(rf"\b(?:def\s+{name}\b|{name}\s*=)", b)]
    return (defining or blocks)[-1]


def passes(code, name, given, want):
    job = json.dumps({"code": code, "name": name, "input": given})
    with tempfile.TemporaryDirectory() as folder:
        try:
            done = subprocess.run(
                [sys.executable, "-I", "-c", WRAPPER], input=job.encode(), cwd=folder, timeout=5, capture_output=True
            )
        except subprocess.TimeoutExpired:
            return False
    return done.returncode == 0 and done.stdout.decode(errors="replace").rstrip("\n") == want.rstrip("\n")


def score(data_source, solution_str, ground_truth, extra_info=None):
    tests = json.loads(ground_truth)
    name = tests["fn_name"]
    code = extract(solution_str, name)
    return float(all(passes(code, name, given, want) for given, want in zip(tests["inputs"], tests["outputs"])))
