import json
import re
import secrets
import subprocess
import sys
import tempfile

BLOCK = re.compile(r"```(?:python3?|py)?[ \t]*\r?\n(.*?)```", re.S | re.I)

CHILD = """
import json, sys
def main(job):
    scope = {"__name__": "solution"}
    exec(job["code"], scope)
    assert callable(scope[job["entry_point"]])
    exec(job["test"], scope)
    print(job["token"])
main(json.load(sys.stdin))
"""


def extract(text):
    blocks = BLOCK.findall(text)
    return blocks[-1] if blocks else text


def one(text, declaration, test, entry_point):
    code = extract(text)
    if not code.strip():
        return 0.0
    if not re.search(rf"^(def )?{entry_point}\b", code, re.M):
        if not re.search(r"^\s+return\b", code, re.M):
            return 0.0
        code = declaration + code
    job = {"code": code, "test": test, "entry_point": entry_point, "token": secrets.token_hex(8)}
    with tempfile.TemporaryDirectory() as folder:
        try:
            run = subprocess.run(
                [sys.executable, "-I", "-S", "-c", CHILD],
                input=json.dumps(job).encode(),
                capture_output=True,
                cwd=folder,
                timeout=2,
                check=True,
            )
        except subprocess.SubprocessError:
            return 0.0
    return float(job["token"].encode() in run.stdout)


def score(completions, declaration, test, entry_point, **_):
    return [one(*row) for row in zip(completions, declaration, test, entry_point)]
