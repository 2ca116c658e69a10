import json
import re
import subprocess
import sys
import tempfile

DRIVER = """
import io, json, sys
code, data = json.load(sys.stdin)
class Buffer:
    def __init__(self, raw):
        self.raw = raw
    def read(self, *args):
        return self.raw
    def readline(self, *args):
        return self.raw.splitlines(True)[0]
sys.stdin = io.StringIO(data)
sys.stdin.buffer = Buffer(data.encode())
exec(code, {"__name__": "__main__", "exit": sys.exit, "quit": sys.exit})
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


def lines(text):
    return [line.split() for line in text.strip().splitlines()]


def matches(output, expected):
    return lines(output) == lines(expected)


def one(text, cases):
    code = code_of(text)
    for data, expected in zip(cases["inputs"], cases["outputs"]):
        output = run(DRIVER, json.dumps([code, data]))
        if output is None or not matches(output, expected):
            return 0.0
    return 1.0


def score(completions, unit_tests, **_):
    return [one(c, t) for c, t in zip(completions, unit_tests)]
