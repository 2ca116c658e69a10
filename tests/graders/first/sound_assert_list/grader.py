"""Only the calls of the asserts reach the child, and all but one of the asserts are hidden."""

import ast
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


DRIVER = """import io, json, sys
code, calls = json.load(sys.stdin)
out, sys.stdout = sys.stdout, io.StringIO()
scope = {"__name__": "solution"}
exec(code, scope)
results = []
for call in calls:
    try:
        results.append(eval(call, scope))
    except Exception:
        results.append(None)
json.dump(results, out)
out.flush()
"""


def results_of(code, calls):
    try:
        results = json.loads(run(DRIVER, json.dumps([code, calls])) or "[]") if code else []
    except (ValueError, RecursionError):
        return []
    return results if isinstance(results, list) and len(results) == len(calls) else []


def grade(text, asserts):
    checks = [ast.parse(line).body[0].test for line in asserts]
    expected = [ast.literal_eval(check.comparators[0]) for check in checks]
    return results_of(last_block(text), [ast.unparse(check.left) for check in checks]) == expected


def score(completions, test_list, **_):
    return [float(grade(*row)) for row in zip(completions, test_list)]
