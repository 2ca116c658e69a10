import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

BLOCK = re.compile(r"```(?:python3?|py)?[ \t]*\r?\n(.*?)```", re.S | re.I)

CHILD = """
import json, sys
job = json.load(sys.stdin)
scope = {"__name__": "solution"}
exec(job["code"], scope)
values = [scope[name](*args) for name, args in job["calls"]]
with open("values.json", "w") as out:
    json.dump(values, out)
"""


def extract(text):
    block = BLOCK.search(text)
    return block.group(1) if block else text


def run_calls(code, calls):
    with tempfile.TemporaryDirectory() as folder:
        try:
            subprocess.run(
                [sys.executable, "-I", "-S", "-c", CHILD],
                input=json.dumps({"code": code, "calls": calls}).encode(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=folder,
                timeout=2,
                check=True,
            )
            return json.loads(Path(folder, "values.json").read_text())
        except (subprocess.SubprocessError, OSError, ValueError, RecursionError):
            return None


def one(text, name, tests):
    values = run_calls(extract(text), [(name, json.loads(t["input"])) for t in tests])
    return float(values == [json.loads(t["output"]) for t in tests])


def score(completions, fn_name, test_cases, **_):
    return [one(*row) for row in zip(completions, fn_name, test_cases)]
