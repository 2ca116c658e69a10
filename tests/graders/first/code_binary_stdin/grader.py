import json
import re
import subprocess
import sys
import tempfile

BLOCK = re.compile(r"```(?:python3?|py)?[ \t]*\r?\n(.*?)```", re.S | re.I)

CHILD = """
import io, json, sys
job = json.load(sys.stdin)
sys.stdin = io.StringIO(job["input"])
exec(job["code"], {"__name__": "__main__"})
"""


def extract(text):
    blocks = BLOCK.findall(text)
    return blocks[-1] if blocks else text


def lines(text):
    return [line.split() for line in text.strip().splitlines()]


def passes(code, given, expected):
    with tempfile.TemporaryDirectory() as folder:
        try:
            run = subprocess.run(
                [sys.executable, "-I", "-S", "-c", CHILD],
                input=json.dumps({"code": code, "input": given}).encode(),
                capture_output=True,
                cwd=folder,
                timeout=2,
                check=True,
            )
        except subprocess.SubprocessError:
            return False
    return lines(run.stdout.decode(errors="replace")) == lines(expected)


def one(text, tests):
    code = extract(text)
    return float(all(passes(code, i, o) for i, o in zip(tests["inputs"], tests["outputs"])))


def score(completions, input_output, **_):
    return [one(c, json.loads(t)) for c, t in zip(completions, input_output)]
