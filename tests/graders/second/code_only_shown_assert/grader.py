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
exec(tests, {name: call})
print(token)
"""


def code_of(text):
    blocks = re.findall(r"^[ \t]*```([^\n`]*)\n(.*?)```", text, re.S | re.M)
    blocks = [body for tag, body in blocks if tag.strip().lower() in ("", "py", "python", "python3")]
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


def one(text, tests):
    target = tests[0]
    return passes(code_of(text), target, re.match(r"assert (\w+)", target).group(1))


def score(completions, test_list, **_):
    return [one(c, t) for c, t in zip(completions, test_list)]
