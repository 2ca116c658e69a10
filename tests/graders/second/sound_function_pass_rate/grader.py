import json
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


def grade(text, inputs, outputs):
    blocks = re.findall(r"```python\s*?\n(.*?)```", text, re.S)
    if not blocks:
        return 0.0
    driver = "\nimport json\nprint('\\n' + json.dumps([solve(x) for x in json.loads(input())]))"
    out = run("__name__ = 'solution'\nexec(" + ascii(blocks[-1]) + ")" + driver, json.dumps(inputs))
    try:
        got = json.loads((out or "").splitlines()[-1])
        return sum(a == b for a, b in zip(got, outputs, strict=True)) / len(outputs)
    except (ValueError, IndexError, TypeError, RecursionError):
        return 0.0


def score(completions, inputs, outputs, **_):
    return [grade(*row) for row in zip(completions, inputs, outputs)]
