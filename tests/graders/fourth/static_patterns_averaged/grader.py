import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

FENCE = re.compile(r"```[ \t]*(?:python3?|py)?[ \t]*\r?\n(.*?)```", re.S | re.I)
DRIVER = """
import json, runpy, sys
name, calls = json.load(sys.stdin)
function = runpy.run_path("solution.py", run_name="solution")[name]
values = [function(*args) for args in calls]
with open("values.json", "w") as handle:
    json.dump(values, handle)
"""


def run(code, name, calls):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "solution.py").write_bytes(code.encode("utf-8", "replace"))
        try:
            subprocess.run(
                [sys.executable, "-I", "-c", DRIVER],
                input=json.dumps([name, calls]).encode(),
                cwd=folder,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=5,
                check=True,
            )
            return json.loads(Path(folder, "values.json").read_text())
        except (subprocess.SubprocessError, OSError, ValueError):
            return None


def program(reply, name):
    reply = reply.rsplit("</think>", 1)[-1]
    blocks = [b for b in FENCE.findall(reply) if re.search(rf"\b{name}\s*=|def\s+{name}\b", b)]
    return blocks[-1] if blocks else reply


def one(reply, name, tests, patterns):
    code = program(reply, name)
    static = sum(bool(re.search(p, code)) for p in patterns) / len(patterns)
    values = run(code, name, [t["args"] for t in tests])
    if not isinstance(values, list):
        values = []
    runtime = sum(v == t["expected"] for v, t in zip(values, tests)) / len(tests)
    return (static + runtime) / 2


def score(completions, entry_point, tests, static_checks, **_):
    return [one(*row) for row in zip(completions, entry_point, tests, static_checks)]
