import re
import subprocess
import sys
import tempfile


def run(code, stdin):
    with tempfile.TemporaryDirectory() as cwd:
        try:
            done = subprocess.run(
                [sys.executable, "-I", "-S", "-c", code],
                input=stdin,
                capture_output=True,
                text=True,
                timeout=2,
                cwd=cwd,
            )
        except (subprocess.TimeoutExpired, OSError, ValueError):
            return None
    return done.stdout if done.returncode == 0 else None


def grade(text, tests):
    blocks = re.findall(r"```python\s*?\n(.*?)```", text, re.S)
    if not blocks:
        return 0.0
    for test in tests:
        out = run(blocks[-1], test["input"])
        if out is None or out.split() != test["output"].split():
            return 0.0
    return 1.0


def score(completions, tests, **_):
    return [grade(*row) for row in zip(completions, tests)]
