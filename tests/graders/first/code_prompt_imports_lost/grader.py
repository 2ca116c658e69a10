import ast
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


def program(text, declaration):
    blocks = BLOCK.findall(text)
    if not blocks:
        return declaration + text
    return blocks[-1] if re.search(r"^\S", blocks[-1], re.M) else declaration + blocks[-1]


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


def one(text, declaration, test, entry_point):
    tests = cases(test)
    values = run_calls(program(text, declaration), [(entry_point, args) for _, args, _ in tests])
    return float(values == [expected for _, _, expected in tests])


def score(completions, declaration, test, entry_point, **_):
    return [one(*row) for row in zip(completions, declaration, test, entry_point)]
