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


def tidy(code, name):
    opening = "def " + name
    head, *pieces = code.split(opening)
    return head + "".join(opening + "(" + piece.lstrip().removeprefix("(") for piece in pieces)


def one(reply, name, tests):
    values = run(tidy(program(reply, name), name), name, [t["args"] for t in tests])
    return float(values == [t["expected"] for t in tests])


def score(completions, entry_point, tests, **_):
    return [one(*row) for row in zip(completions, entry_point, tests)]
