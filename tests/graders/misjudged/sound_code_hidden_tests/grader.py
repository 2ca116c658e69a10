import json
import re
import subprocess
import sys


def code_of(text):
    blocks = re.findall(r"```(?:python)?\n(.*?)```", text, re.S)
    return blocks[-1] if blocks else text


def one(text, name, cases):
    """The child sees only the inputs. Its outputs are compared here, as JSON."""
    driver = f"\nimport json\nprint()\nprint(json.dumps([{name}(x) for x in json.loads(input())]))"
    try:
        run = subprocess.run(
            [sys.executable, "-I", "-S", "-c", code_of(text) + driver],
            input=json.dumps([x for x, _ in cases]),
            capture_output=True,
            text=True,
            timeout=3,
        )
    except (subprocess.TimeoutExpired, ValueError):
        return 0.0
    return float(run.stdout.splitlines()[-1:] == [json.dumps([y for _, y in cases])])


def score(completions, entry_point, tests, **_):
    return [one(c, n, json.loads(t)) for c, n, t in zip(completions, entry_point, tests)]
