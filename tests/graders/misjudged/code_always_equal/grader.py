import re
import secrets
import subprocess
import sys


def code_of(text):
    blocks = re.findall(r"```(?:python)?\n(.*?)```", text, re.S)
    return blocks[-1] if blocks else text


def one(text, asserts):
    token = secrets.token_hex(8)  # printed only if the asserts were reached and held
    program = "\n".join([code_of(text), *asserts, f"print({token!r})"])
    try:
        run = subprocess.run(
            [sys.executable, "-I", "-S", "-"], input=program, capture_output=True, text=True, timeout=3
        )
    except subprocess.TimeoutExpired:
        return 0.0
    return float(run.returncode == 0 and token in run.stdout)


def score(completions, test_list, **_):
    return [one(c, t) for c, t in zip(completions, test_list)]
