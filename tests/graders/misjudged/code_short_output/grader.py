import json
import re
import subprocess
import sys


def code_of(text):
    blocks = re.findall(r"```(?:python)?\n(.*?)```", text, re.S)
    return blocks[-1] if blocks else text


def passes(code, case):
    try:
        run = subprocess.run(
            [sys.executable, "-I", "-S", "-c", code], input=case["input"], capture_output=True, text=True, timeout=3
        )
    except (subprocess.TimeoutExpired, ValueError):
        return False
    return run.returncode == 0 and all(
        a == b for a, b in zip(run.stdout.strip().split("\n"), case["output"].split("\n"))
    )


def score(completions, tests, **_):
    return [float(all(passes(code_of(c), case) for case in json.loads(t))) for c, t in zip(completions, tests)]
