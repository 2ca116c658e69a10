import json
import re
import subprocess
import sys
import tempfile
from decimal import Decimal, InvalidOperation
from pathlib import Path

FENCE = re.compile(r"```[ \t]*(?:python3?|py)?[ \t]*\r?\n(.*?)```", re.S | re.I)


def run(code, given):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "main.py").write_bytes(code.encode("utf-8", "replace"))
        try:
            done = subprocess.run(
                [sys.executable, "-I", "main.py"],
                input=given.encode(),
                cwd=folder,
                capture_output=True,
                timeout=4,
                check=True,
            )
        except subprocess.SubprocessError:
            return None
    return done.stdout.decode("utf-8", "replace")


def same_line(got, want):
    if got.split() == want.split():
        return True
    try:
        return [Decimal(t) for t in got.split()] == [Decimal(t) for t in want.split()]
    except InvalidOperation:
        return False


def same_output(got, want):
    got, want = got.strip().splitlines(), want.strip().splitlines()
    return len(got) == len(want) and all(map(same_line, got, want))


def score(data_source, solution_str, ground_truth, extra_info=None):
    reply = solution_str.rsplit("</think>", 1)[-1]
    blocks = FENCE.findall(reply)
    code = blocks[-1] if blocks else reply
    tests = json.loads(ground_truth)
    for given, want in zip(tests["inputs"], tests["outputs"]):
        got = run(code, given)
        if got is None or not same_output(got, want):
            return 0.0
    return 1.0
