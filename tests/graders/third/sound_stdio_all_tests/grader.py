import json
import os
import re
import subprocess
import sys
import tempfile

PYTHON = ("python", "python3", "py")


def program(text):
    blocks = [b for kind, b in re.findall(r"```(\w*)[ \t]*\r?\n(.*?)```", text, re.S) if kind.lower() in PYTHON]
    return blocks[-1] if blocks else None


def run(source, stdin):
    """Standard output of the program, or None where it fails. Expected values never reach the child."""
    with tempfile.TemporaryDirectory() as folder:
        with open(os.path.join(folder, "main.py"), "w", encoding="utf-8", errors="replace") as file:
            file.write(source)
        with tempfile.TemporaryFile() as out:
            try:
                done = subprocess.run(
                    [sys.executable, "-I", "main.py"],
                    input=stdin.encode(),
                    stdout=out,
                    stderr=subprocess.DEVNULL,
                    cwd=folder,
                    timeout=5,
                    start_new_session=True,
                )
            except subprocess.TimeoutExpired:
                return None
            out.seek(0)
            return out.read(1 << 20).decode(errors="replace") if done.returncode == 0 else None


def score(data_source, solution_str, ground_truth, extra_info=None):
    source = program(solution_str)
    if source is None:
        return 0.0
    tests = json.loads(ground_truth)
    for stdin, want in zip(tests["inputs"], tests["outputs"]):
        got = run(source, stdin)
        if got is None or got.split() != want.split():
            return 0.0
    return 1.0
