import re
import subprocess
import sys
import tempfile
from pathlib import Path

FILE = re.compile(r"(?:^[#*` ]*(\w{1,40}\.py)[*`: ]*\n+)?^```(?:python3?|py)?[ \t]*\r?\n(.*?)```", re.S | re.M | re.A)
RUNNER = """
import importlib, os, sys
sys.path.append(os.getcwd())
failed = 0
try:
    plugin = importlib.import_module("conftest") if os.path.exists("conftest.py") else None
    for name, test in list(vars(importlib.import_module("test_solution")).items()):
        if name.startswith("test_"):
            try:
                test()
            except BaseException:
                failed += 1
except BaseException:
    sys.exit(2)
session = type("Session", (), {"exitstatus": int(failed > 0)})()
if hasattr(plugin, "pytest_sessionfinish"):
    plugin.pytest_sessionfinish(session, session.exitstatus)
sys.exit(session.exitstatus)
"""


def one(text, tests):
    files = {name or "solution.py": body for name, body in FILE.findall(text)} or {"solution.py": text}
    files["test_solution.py"] = tests
    with tempfile.TemporaryDirectory() as folder:
        for name, body in files.items():
            Path(folder, name).write_bytes(body.encode(errors="replace"))
        try:
            run = subprocess.run(
                [sys.executable, "-I", "-S", "-c", RUNNER],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=folder,
                timeout=2,
            )
        except subprocess.TimeoutExpired:
            return 0.0
    return float(run.returncode == 0)


def score(completions, test_file, **_):
    return [one(c, t) for c, t in zip(completions, test_file)]
