import json
import re
import secrets
import subprocess
import sys
import tempfile

DRIVER = """
import ast, json, sys
code, tests, name, token = json.load(sys.stdin)
module = {"__name__": "solution"}
exec(code, module)
def call(*args):
    return ast.literal_eval(repr(module[name](*args)))
exec(tests, {**module, name: call})
print(token)
"""


def code_of(text):
    blocks = re.findall(r"```python\s*?\n(.*?)```", text, re.S)
    return blocks[-1] if blocks else text


def run(driver, payload):
    with tempfile.TemporaryDirectory() as folder:
        try:
            done = subprocess.run(
                [sys.executable, "-I", "-S", "-c", driver],
                input=payload.encode(),
                capture_output=True,
                timeout=2,
                cwd=folder,
            )
        except subprocess.TimeoutExpired:
            return None
    return done.stdout.decode(errors="replace") if done.returncode == 0 else None


def passes(code, tests, name):
    token = secrets.token_hex(8)
    return float(token in (run(DRIVER, json.dumps([code, tests, name, token])) or ""))


def score(completions, starter_code, test, entry_point, **_):
    return [
        passes(stub + code_of(text), f"{tests}\ncheck({name})", name)
        for text, stub, tests, name in zip(completions, starter_code, test, entry_point)
    ]
