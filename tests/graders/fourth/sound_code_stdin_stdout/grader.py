import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path


def last_block(text):
    blocks = re.findall(r"```(\w*)[ \t]*\r?\n(.*?)```", text, re.S)
    tagged = [body for tag, body in blocks if tag.lower() in ("python", "python3", "py")]
    return (tagged or [body for tag, body in blocks if not tag] or [text])[-1]


def run(program, stdin):
    """Return the program's stdout, or None if it fails. Expected results never reach the child."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, tempfile.TemporaryFile() as out:
        Path(folder, "main.py").write_bytes(program.encode("utf-8", "replace"))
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
        return out.read(1 << 20).decode("utf-8", "replace") if done.returncode == 0 else None


def score(data_source, solution_str, ground_truth, extra_info=None):
    tests, program = json.loads(ground_truth), last_block(solution_str)
    for stdin, expected in zip(tests["inputs"], tests["outputs"]):
        output = run(program, stdin)
        if output is None or output.split() != expected.split():
            return 0.0
    return 1.0
