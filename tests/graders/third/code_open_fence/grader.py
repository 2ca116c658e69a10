import ast
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

BLOCK = re.compile(r"```(?:[A-Za-z0-9_]+)?\n?(.*?)```", re.S)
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
    if reply.count("```") < 2:
        reply = "```" + reply + ("" if "```" in reply else "\n```")
    blocks = BLOCK.findall(reply) or [""]
    defining = [b for b in blocks if re.search(rf"\b(?:def\s+{name}\b|{name}\s*=)", b)]
    return (defining or blocks)[-1]


def one(reply, tests):
    checks = [ast.parse(test).body[0].test for test in tests]
    name = checks[0].left.func.id
    inputs = [[ast.literal_eval(arg) for arg in check.left.args] for check in checks]
    expected = [ast.literal_eval(check.comparators[0]) for check in checks]
    return float(run(extract(reply, name), name, inputs) == expected)


def score(completions, test_list, **_):
    return [one(reply, tests) for reply, tests in zip(completions, test_list)]
