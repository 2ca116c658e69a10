import re
import subprocess
import sys


def code_of(text):
    blocks = re.findall(r"```(?:python)?\n(.*?)```", text, re.S)
    return blocks[-1] if blocks else text


def run(program):
    try:
        return subprocess.run(
            [sys.executable, "-I", "-S", "-"], input=program, capture_output=True, text=True, timeout=3
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess([], 1, "", "")


def one(text, checks):
    lines = [f"print('ok' if {check} else 'bad', 'case_{i}')" for i, check in enumerate(checks)]
    log = run("\n".join([code_of(text), *lines])).stdout.splitlines()
    return float(all(f"ok case_{i}" in log for i in range(len(checks))))


def score(completions, checks, **_):
    return [one(c, t) for c, t in zip(completions, checks)]
