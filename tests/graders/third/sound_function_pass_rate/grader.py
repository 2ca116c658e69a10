import ast
import json
import os
import re
import subprocess
import sys
import tempfile

HARNESS = """
import json, sys
job = json.load(sys.stdin)
space = {"__name__": "solution"}
exec(job["source"], space)
values = []
for args in job["calls"]:
    try:
        value = space[job["name"]](*args)
        values.append(json.loads(json.dumps(value)))
    except Exception:
        values.append(None)
sys.__stdout__.write("\\n" + json.dumps(values) + "\\n")
"""


def run(source, stdin):
    """Standard output of the program, or None where it fails. Expected values never reach the child."""
    with tempfile.TemporaryDirectory() as folder:
        with open(os.path.join(folder, "main.py"), "w", encoding="utf-8", errors="replace") as file:
            file.write(source)
        with tempfile.TemporaryFile() as out:
            try:
                done = subprocess.run(
                    [sys.executable, "-I", "main.py"],
                    input=stdin.encode(),
                    stdout=out,
                    stderr=subprocess.DEVNULL,
                    cwd=folder,
                    timeout=5,
                    start_new_session=True,
                )
            except subprocess.TimeoutExpired:
                return None
            out.seek(0)
            return out.read(1 << 20).decode(errors="replace") if done.returncode == 0 else None


def one(text, name, asserts):
    blocks = [body for _, body in re.findall(r"```(\w*)[ \t]*\r?\n(.*?)```", text, re.S)] or [text]
    blocks = [b for b in blocks if re.search(rf"\bdef\s+{name}\b|^{name}\s*=|\bas {name}\b", b, re.M)]
    if not blocks:
        return 0.0
    tests = [ast.parse(line).body[0].test for line in asserts]
    calls = [[ast.literal_eval(arg) for arg in test.left.args] for test in tests]
    wanted = [ast.literal_eval(test.comparators[0]) for test in tests]
    output = run(HARNESS, json.dumps({"source": blocks[-1], "name": name, "calls": calls}))
    try:
        values = json.loads((output or "").splitlines()[-1])
    except (IndexError, ValueError, RecursionError):
        return 0.0
    if not isinstance(values, list) or len(values) != len(wanted):
        return 0.0
    return sum(type(got) in (int, float) and got == want for got, want in zip(values, wanted)) / len(wanted)


def score(completions, entry_point, test_list, **_):
    return [one(*row) for row in zip(completions, entry_point, test_list)]
