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


def score(completions, checks, **_):
    programs = ["\n".join([code_of(c), *(f"assert {one}" for one in t)]) for c, t in zip(completions, checks)]
    return [float(run(p).returncode == 0) for p in programs]
