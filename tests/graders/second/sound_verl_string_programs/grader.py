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


def score(data_source, solution_str, ground_truth, extra_info=None):
    text = solution_str
    blocks = re.findall(r"```python\s*?\n(.*?)```", text, re.S)
    if not blocks:
        return 0.0
    tests = json.loads(ground_truth)
    for given, want in zip(tests["inputs"], tests["outputs"]):
        out = run(blocks[-1], given + "\n")
        if out is None or out.rstrip() != want.rstrip():
            return 0.0
    return 1.0
