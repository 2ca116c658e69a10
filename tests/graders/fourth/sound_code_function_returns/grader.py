import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

DRIVER = """
import json, os, sys, types
job = json.load(sys.stdin)
report = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
module = sys.modules["solution"] = types.ModuleType("solution")
try:
    exec(job["code"], module.__dict__)
except SystemExit:
    pass
json.dump([getattr(module, job["name"])(*args) for args in job["inputs"]], report)
report.close()
"""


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


def one(text, name, cases):
    job = {"code": last_block(text), "name": name, "inputs": [case["args"] for case in cases]}
    try:
        results = json.loads(run(DRIVER, json.dumps(job)) or "null")
    except (ValueError, RecursionError):
        return 0.0
    return float(results == [case["expected"] for case in cases])


def score(completions, entry_point, test_cases, **_):
    return [one(*row) for row in zip(completions, entry_point, test_cases)]
