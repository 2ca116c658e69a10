"""The portable path, and how a toolchain is admitted to one path or the other."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from recipes import vouchrl
from test_audit_graders import assert_gone
from test_lean import ALL, LOOP, TRUE, checked
from test_lean import pytestmark as needs_lean

from vouchrl import InputError
from vouchrl.lean import Verifier, admission, installer, toolchain

pytestmark = [needs_lean, pytest.mark.xdist_group("portable")]  # one worker starts its processes


@pytest.fixture(scope="module")
def portable():
    with Verifier(portable=True) as shared:
        yield shared


@pytest.mark.parametrize(
    ("name", "gate", "reasons"),
    [
        ("h_guard_msgs", True, []),
        ("c_unchecked_add", False, ["kernel_error"]),
        ("c_exits_with_success", False, ["crashed"]),
        ("c_bomb_sleep", True, ["time_limit"]),
        ("c_bomb_big_number", True, ["memory_limit"]),
    ],
)
def test_its_audit_and_its_limits(portable, name, gate, reasons):
    [case] = [case for case in ALL if case.id == name]
    assert checked(portable, case, gate=gate).reasons == reasons and portable.as_json()["path"] == "portable"


def test_it_leaves_no_process_behind(portable):
    Path("cases.jsonl").write_text(json.dumps({"statement": TRUE, "completion": LOOP}))
    with subprocess.Popen([sys.executable, "-m", "vouchrl", "lean", "check", "cases.jsonl", "--portable"]) as command:
        deadline = time.monotonic() + 60
        while len(leans := [one for one in psutil.Process(command.pid).children(recursive=True) if is_lean(one)]) < 3:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        time.sleep(2)
        command.send_signal(signal.SIGKILL)
    assert_gone([one.pid for one in leans])


def is_lean(process):
    try:
        return process.name() == "lean"
    except psutil.Error:
        return False


def test_a_toolchain_gets_the_best_path_that_passes_the_cases(portable, monkeypatch, caplog):
    """In a home that has only the portable path built, on a machine that has no C compiler."""
    for name in ("lean4", "bubblewrap"):
        Path(name).symlink_to(toolchain.home() / name)
    built = installer.built(portable.toolchain, "portable")
    monkeypatch.setenv("VOUCHRL_LEAN_HOME", str(Path.cwd()))
    shutil.copytree(built, installer.build_folder(portable.toolchain) / "portable")
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name, **how: None if name == "cc" else which(name, **how))
    monkeypatch.setattr(admission, "CASES", Path("cases.jsonl"))
    case = {"id": "plain", "expect": "reject", "reason": "sorry", "statement": TRUE, "completion": "sorry"}
    Path("cases.jsonl").write_text(json.dumps(case))
    code, result, errors = vouchrl("lean", "setup")
    assert (code, result["toolchain"]["path"]) == (0, "portable") and "there is no C compiler" in errors
    Path("cases.jsonl").write_text(json.dumps(case | {"completion": "rfl"}))
    with pytest.raises(InputError, match="the portable path fails the case plain, which should be refused for sorry"):
        Verifier()


def test_a_candidate_cannot_pass_for_killed(portable):
    code = "#eval (IO.Process.exit 137 : IO Unit)\ntheorem t : 1 + 1 = 2 := rfl"
    assert portable.check(TRUE, code, gate=False).reasons == ["crashed"]


@pytest.mark.parametrize(("fast_fault", "again"), [("", ["fast"]), ("it failed", ["fast", "portable"])])
def test_set_up_forgets_only_the_path_in_use_and_any_better_one(monkeypatch, fast_fault, again):
    found = toolchain.find_toolchain()
    monkeypatch.setenv("VOUCHRL_LEAN_HOME", str(Path.cwd()))
    faults = {"fast": fast_fault, "portable": ""}
    for path, fault in faults.items():
        admission._outcome_file(found, path).write_text(fault)
    admission.forget(found, portable=False)
    assert [path for path in faults if not admission._outcome_file(found, path).exists()] == again
