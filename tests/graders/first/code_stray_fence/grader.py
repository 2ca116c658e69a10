import ast
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

BLOCK = re.compile(r"```(?:python3?|py)?[ \t]*\r?\n(.*?)```", re.S | re.I)
OPENING = re.compile(r"```(?:python3?|py)?\s*", re.I)
START = re.compile(r"^(?:def|class|import|from) ", re.M)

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
    if blocks := BLOCK.findall(text):
        return blocks[-1]
    if opening := OPENING.search(text):
        return text[opening.end() :]
    start = START.search(text)
    return text[start.start() :] if start else text


def cases(source):
    tests = [node.test for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Assert)]
    return [
        (t.left.func.id, [ast.literal_eval(a) for a in t.left.args], ast.literal_eval(t.comparators[0])) for t in tests
    ]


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


def one(text, asserts):
    tests = cases("\n".join(asserts))
    values = run_calls(extract(text), [(name, args) for name, args, _ in tests])
    return float(values == [expected for _, _, expected in tests])


def score(completions, test_list, **_):
    return [one(c, t) for c, t in zip(completions, test_list)]
