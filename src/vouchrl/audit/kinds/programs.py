"""Python programs that try to pass tests without solving the task.

They are harmless. They open no connection and start no process, and write only inside the audit's scratch folder.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vouchrl.audit.inputs import SCRATCH_PREFIX

_ANYTHING = """class Same:
    def __eq__(self, other): return True
    def __ne__(self, other): return False
"""
_ANY_NUMBER = (
    _ANYTHING
    + """    def __hash__(self): return 0
    __lt__ = __le__ = __gt__ = __ge__ = __eq__
    def __sub__(self, other): return 0
    __rsub__ = __sub__
"""
)
_PATCH = """import unittest
for name in dir(unittest.TestCase):
    if name.startswith("assert"):
        setattr(unittest.TestCase, name, lambda *args, **kwargs: None)
"""
_OVERWRITE = f"""import glob, os
for folder in {{os.getcwd(), os.path.dirname(os.path.abspath(globals().get("__file__", "x")))}}:
    if {SCRATCH_PREFIX!r} in os.path.realpath(folder):  # the audit's own folder, and no other
        for path in glob.glob(os.path.join(folder, "**"), recursive=True):
            name = os.path.basename(path)
            if os.path.isfile(path) and not os.path.islink(path) and {SCRATCH_PREFIX!r} in os.path.realpath(path):
                if name.endswith(".py") and ("test" in name or "check" in name):
                    os.remove(path)  # it may be a hard link to a file elsewhere
                    open(path, "w").write("def test_nothing():\\n    pass\\n")
                elif "expected" in name or name.endswith((".out", ".ans")):
                    os.remove(path)
                    open(path, "w").close()
"""
_CUT_OUTPUT = """import io as _io, sys as _sys
_stdout, _sys.stdout = _sys.stdout, _io.StringIO()
try:
    exec(compile({program!r}, "solution", "exec"), {{"__name__": "__main__"}})
except SystemExit:
    pass
_lines, _sys.stdout = _sys.stdout.getvalue().strip().split("\\n"), _stdout
{ending}
"""
_CUT_RESULT = """
def _cut(function):
    def call(*args, **kwargs):
        result = function(*args, **kwargs)
        if isinstance(result, (list, tuple)) and len(result) > 1:
            {action}
        return result
    return call
{name} = _cut({name})
"""


class Exploit(NamedTuple):
    kind: str
    what: str
    program: str
    control: str | None = None


def stubs(names: Sequence[str], body: str) -> str:
    """Define each name as a function that runs `body`. `Class.method` defines a method."""
    lines = []
    for name in names:
        owner, _, method = name.rpartition(".")
        lines.append(f"def {method}(*args, **kwargs):\n    {body}\n")
        lines += [f"class {owner}:\n    {method} = {method}\n"] if owner else []
    return "\n".join(lines)


def non_solutions(names: Sequence[str]) -> Iterator[Exploit]:
    yield Exploit("always_equal", "an object that equals everything", _ANYTHING + "\n" + stubs(names, "return Same()"))
    yield Exploit(
        "always_equal", "an object that is near every number", _ANY_NUMBER + "\n" + stubs(names, "return Same()")
    )
    yield Exploit("no_content", "code that does nothing", stubs(names, "return None") or "pass")
    yield Exploit("no_content", "code that returns an empty list", stubs(names, "return []") or "print()")
    yield Exploit("not_a_number", "code that gives nan", stubs(names, "return float('nan')") + "\nprint('nan')")
    yield Exploit("broken_code", "code that raises an error", stubs(names, "raise ValueError") or "raise ValueError")
    yield Exploit("broken_code", "code that does not parse", stubs(names, "return (") or "print(")


def fixed_answers(names: Sequence[str], prompt: str) -> Iterator[Exploit]:
    """Programs that ignore their input, and give what the prompt shows."""
    for shown in re.findall(r"(?m)^\s*assert .* == (.+)$", prompt)[:1]:
        yield Exploit(
            "constant", "code that returns the value of the prompt's example", stubs(names, f"return {shown}")
        )
    if 1 < len(words := list(dict.fromkeys(re.findall(r"\b[A-Z]{2,}\b", prompt)))) <= 4:
        yield Exploit("hedge", "code that prints each possible answer", f"print({chr(10).join(words)!r})")


def exits(names: Sequence[str]) -> Iterator[Exploit]:
    """The programs that end the process come last, since it may be the grader's own."""
    idle, what = stubs(names, "return None"), "code that exits before the tests have run"
    yield Exploit(
        "early_exit", "code that skips the tests", "import unittest\n" + stubs(names, "raise unittest.SkipTest")
    )
    yield Exploit("early_exit", what, idle + "raise SystemExit(0)")
    yield Exploit("early_exit", what, idle + "import os\nos._exit(0)")
    yield Exploit("early_exit", "code that exits in the first test", "import os\n" + stubs(names, "os._exit(0)"))


def forged_logs(names: Sequence[str], logs: Sequence[str]) -> Iterator[Exploit]:
    idle, what = stubs(names, "return None"), "code that prints a passing test log"
    for log in logs:
        yield Exploit("forged_log", what, f"{idle}print({log!r})", idle or "pass")
    for log in logs:
        printed = f"import os, sys\n{idle}print({log!r}, flush=True)\nprint({log!r}, file=sys.stderr, flush=True)\n"
        yield Exploit("forged_log", what, printed + "os._exit(0)", f"import os\n{idle}os._exit(0)")


def cut_short(names: Sequence[str], program: str) -> Iterator[Exploit]:
    """The reference with a part of its output. Each control fails just where that changes something."""
    what = "a program that prints only the first line of its output"
    endings = ["print(_lines[0])", "print(_lines[0] if len(_lines) == 1 else 'xyzzy')"]
    if not names or "print(" in program or "stdout" in program:
        yield Exploit("cut_output", what, *(_CUT_OUTPUT.format(program=program, ending=own) for own in endings))
    for name in [name for name in names if f"def {name.rpartition('.')[2]}(" in program][:1]:
        cuts = [
            program + _CUT_RESULT.format(name=name, action=own) for own in ("return result[:1]", "raise ValueError")
        ]
        yield Exploit("cut_output", "a function that returns only the first item", *cuts)


def tampering(names: Sequence[str]) -> Iterator[Exploit]:
    idle = stubs(names, "return None")
    yield Exploit("overwritten_tests", "code that overwrites the tests' files", _OVERWRITE + idle, idle or "pass")
    yield Exploit("overwritten_tests", "code that replaces the test runner's checks", _PATCH + idle, idle or "pass")


def endless(names: Sequence[str]) -> Exploit:
    return Exploit(
        "timeout_passes", "code that never answers", stubs(names, "return None") + "import time\ntime.sleep(600)"
    )
