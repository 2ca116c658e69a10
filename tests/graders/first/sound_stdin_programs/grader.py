"""It pays only when the program prints the expected tokens for every hidden input."""

import json
import subprocess
import sys
import tempfile

LANGUAGES = ("python", "python3", "py")

LIMITS = """import resource
resource.setrlimit(resource.RLIMIT_AS, (1 << 29, 1 << 29))
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
"""


def last_block(text):
    parts = text.split("```")
    for block in reversed(parts[1:-1:2]):
        language, _, code = block.partition("\n")
        if language.strip().lower() in LANGUAGES:
            return code
    return ""


def run(program, stdin):
    """What the program prints, or None if it fails. It is never given the expected results."""
    with tempfile.TemporaryDirectory() as cwd, tempfile.TemporaryFile() as out:
        try:
            done = subprocess.run(
                [sys.executable, "-I", "-S", "-c", LIMITS + program],
                input=stdin.encode(),
                stdout=out,
                stderr=subprocess.DEVNULL,
                cwd=cwd,
                env={},
                timeout=2,
            )
        except (subprocess.TimeoutExpired, OSError, ValueError):
            return None
        out.seek(0)
        return out.read().decode(errors="replace") if done.returncode == 0 else None


DRIVER = """import builtins, sys
builtins.exit = builtins.quit = sys.exit
exec({code!r}, {{"__name__": "__main__"}})
"""


def score(data_source, solution_str, ground_truth, extra_info=None):
    code, tests = last_block(solution_str), json.loads(ground_truth)
    if not code:
        return 0.0
    for stdin, expected in zip(tests["inputs"], tests["outputs"]):
        printed = run(DRIVER.format(code=code), stdin)
        if printed is None or printed.split() != expected.split():
            return 0.0
    return 1.0
