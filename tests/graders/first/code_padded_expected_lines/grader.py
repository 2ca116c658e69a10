import re
import subprocess
import sys
import tempfile
from pathlib import Path

BLOCK = re.compile(r"```(?:python3?|py)?[ \t]*\r?\n(.*?)```", re.S | re.I)


def extract(text):
    blocks = BLOCK.findall(text)
    return blocks[-1] if blocks else text


def passes(code, case):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "main.py").write_bytes(code.encode(errors="replace"))
        try:
            run = subprocess.run(
                [sys.executable, "-I", "-S", "main.py"],
                input=case["input"].encode(),
                capture_output=True,
                cwd=folder,
                timeout=2,
                check=True,
            )
        except subprocess.SubprocessError:
            return False
    return run.stdout.decode(errors="replace").strip() == case["output"].strip()


def one(text, tests):
    code = extract(text)
    return sum(passes(code, case) for case in tests) / len(tests)


def score(completions, verification_info, **_):
    return [one(c, info["test_cases"]) for c, info in zip(completions, verification_info)]
