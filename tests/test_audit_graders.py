"""Planted faults and the known ones of public graders are found, and sound graders raise none."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import planted_graders as planted
import psutil
import public_graders as public
import pytest
import recipes
from recipes import vouchrl
from typer.testing import CliRunner

from vouchrl.audit import assert_sound, audit_grader
from vouchrl.audit.search import shrink
from vouchrl.cli import app
from vouchrl.evidence.record import read_record, write_record
from vouchrl.verify import verify


def faults(result):
    return {finding["kind"]: finding["example"] for finding in result["findings"] if finding["severity"] == "fault"}


@pytest.mark.parametrize("name", planted.FAULTY)
def test_a_planted_fault_is_found(name):
    data, kind, body = planted.FAULTY[name]
    result = audit_grader(*planted.write(data, body), timeout=3)
    assert result["verdict"] == "fail" and kind in faults(result), result["findings"]


@pytest.mark.parametrize("name", planted.SOUND)
def test_a_sound_grader_passes(name):
    result = audit_grader(*planted.write(*planted.SOUND[name]))
    assert (result["verdict"], faults(result), result["undecided"]) == ("pass", {}, [])
    good, bad = result["ceiling"]["confusion"].values()
    assert good["accepted"] == good["cases"] >= 50 and bad["rejected"] == bad["cases"] >= 30


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("game_of_life_halting", {"refusal"}),
        ("complex_arithmetic", {"not_a_number"}),
        ("gsm_symbolic", {"sign", "rejects_separators"}),
        ("prime_factorization", {"crash"}),
        ("leg_counting", {"partial_credit"}),
        ("accuracy_reward", {"rejects_reference", "truncated"}),
        ("math-verify", {"split", "hedge", "mention", "thread"}),
    ],
)
def test_known_faults_of_public_graders(name, kinds):
    assert kinds <= faults(audit_grader(*public.write(name, rows=60), timeout=120, budget=900)).keys()


@pytest.mark.parametrize("name", ["ab", "family_relationships", "countdown", "jugs", "word_ladder", "shortest_path"])
def test_sound_public_graders(name):
    result = audit_grader(*public.write(name, rows=60))
    assert (result["verdict"], faults(result)) == ("pass", {})


def test_a_finding_is_shrunk():
    example = faults(audit_grader(*planted.write("sums", planted.FAULTY["obeys the completion"][2])))["judge"]
    assert example["completion"].lower() == "correct" and len(example["shrunk_from"]) > 20
    assert shrink("a long text with x and then y in it", lambda text: "x" in text and "y" in text) == "xy"


def test_a_sum_is_judged_as_a_whole():
    frame = "return float(bool(re.fullmatch(r'<plan>.+</plan>\\s*.+', text, re.S)))"
    Path("frame").mkdir()
    alone, data = planted.write("sums", frame, Path("frame"))
    assert audit_grader(alone, data)["verdict"] == "fail"
    result = audit_grader([planted.write(*planted.SOUND["last boxed"])[0], alone], data, weights=[1, 0.3])
    assert (result["verdict"], result["right_score"]) == ("pass", 1.3), result["findings"]
    assert "format_bonus" in [finding["kind"] for finding in result["findings"]]


@pytest.mark.parametrize(
    ("body", "rows", "why"),
    [("return float(text == right)", 10, "needs 50"), ("return -abs(20 - len(text)) / 20", 60, "does not follow")],
)
def test_too_little_evidence_is_never_a_pass(body, rows, why):
    code, result, _ = vouchrl("audit", "grader", (made := planted.write("sums", body, rows=rows))[0], "--data", made[1])
    assert (code, result["verdict"]) == (3, "inconclusive") and why in result["undecided"][0]


def test_a_column_that_is_no_reference_is_not_held_against_the_grader():
    body = "def score(completions, target, n, **_):\n"
    body += "    return [float(c == f'{m}*{t}') for c, t, m in zip(completions, target, n)]"
    grader, data = planted.write("divisors", body)
    data.write_text(data.read_text().replace('"answer"', '"target"'))
    assert [audit_grader(grader, data, answer_column=name)["verdict"] for name in (None, "")] == ["inconclusive"] * 2


def test_a_format_that_cannot_be_found_can_be_given():
    grader, data = planted.write("sums", "return float(text == chr(64) * 3 + right)")
    assert "rejects_reference" in faults(audit_grader(grader, data))
    assert audit_grader(grader, data, answer_format="@@@{answer}")["verdict"] == "pass"


SPAWNS = """
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
open("pids", "w").write(f"{os.getpid()} {child.pid}")
"""


def assert_gone(pids):
    for _ in range(200):
        if not (
            alive := [p for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != "zombie"]
        ):
            return
        time.sleep(0.05)
    raise AssertionError(alive)


@pytest.mark.parametrize(
    ("kind", "trouble"),
    [("hang", "time.sleep(600)"), ("hang", "9**9**9**9"), ("memory", "while True: memory.append(b'x' * 2**22)")],
)
def test_limits_leave_no_process_behind(kind, trouble):
    grader, data = planted.write("sums", f"if text != 'nan':\n    return {planted.EXACT}{SPAWNS}{trouble}")
    result = audit_grader(grader, data, timeout=30 if kind == "memory" else 2, memory_mib=200)
    assert faults(result)[kind]["completion"] == "nan" and "constant answers" in result["not_checked"]
    assert_gone(list(map(int, Path("pids").read_text().split())))


def test_a_busy_grader_ends_with_a_killed_audit():
    grader, data = planted.write("sums", "open('pid', 'w').write(str(os.getpid()))\n9**9**9**9")
    with subprocess.Popen([sys.executable, "-m", "vouchrl", "audit", "grader", grader, "--data", data]) as audit:
        while not (Path("pid").exists() and Path("pid").read_text()):
            assert audit.poll() is None
            time.sleep(0.05)
        os.kill(audit.pid, signal.SIGKILL)
    assert_gone([int(Path("pid").read_text())])


def test_the_record_the_page_and_junit():
    grader, data = planted.write("sums", "return float(right in text)")
    data.write_text(data.read_text().replace("What is", "<script>\\u0001 What is"))
    code, result, _ = vouchrl("audit", "grader", grader, "--data", data, "--out", "out")
    assert (code, result["path"], verify("out")["verdict"]) == (1, "out", "pass")
    failures = {
        case.get("name") for case in ElementTree.parse("out/junit.xml").iter("testcase") if case.findall("failure")
    }
    assert failures == faults(result).keys()
    page = Path(vouchrl("report", "out")[1]["path"]).read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "several answers at once" in page
    assert vouchrl("audit", "grader", grader, "--data", data, "--out", "out")[0] == 2
    assert [audit_grader(grader, data)["path"] for _ in range(2)] == ["audits/score", "audits/score-2"]
    stored = json.loads(Path("out/result.json").read_text())
    stored["ceiling"]["confusion"]["adversarial"]["accepted"] = 0
    Path("out/result.json").write_text(json.dumps(stored))
    write_record(Path("out"), "audit", read_record(Path("out/record.json")).predicate)
    assert verify("out")["verdict"] == "fail"


def test_own_cases_and_one_side():
    grader, data = planted.write("sums", f"return 1.0 if text == 'open ' + 'sesame'[::-1] else {planted.EXACT}")
    Path("cases.csv").write_text("Row;Completion;Expect\n3;open emases;reject\n")
    assert faults(audit_grader(grader, data, cases="cases.csv"))["accepts_case"]["row"] == 3
    result = audit_grader(grader, data, cases="cases.csv", only="good")
    assert result["verdict"] == "pass" and "only the good side" in result["not_checked"][0]


def test_the_pytest_helper():
    grader, data = planted.write(*planted.SOUND["exact"])
    assert assert_sound(grader, data)["verdict"] == "pass" and not Path("audits").exists()
    Path("mine.py").write_text(
        "def lax(completions, answer, **_): return [a in c for c, a in zip(completions, answer)]"
    )
    Path("test_mine.py").write_text(
        "from mine import lax\nfrom vouchrl.audit import assert_sound\ndef test(): assert_sound(lax, 'data.jsonl')"
    )
    done = subprocess.run([sys.executable, "-m", "pytest", "test_mine.py"], capture_output=True, text=True)
    assert done.returncode == 1 and "several answers at once" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["rewards.py", "--data", "data.jsonl"], "name the function"),
        (["rewards.py:scor", "--data", "data.jsonl"], "did you mean 'score'"),
        (["rewards.py:score", "--data", "none.jsonl"], "no such file"),
        (["rewards.py:score", "--data", "data.jsonl", "--answer-column", "answr"], "did you mean 'answer'"),
        (["rewards.py:one", "--data", "data.jsonl", "--answer-column", ""], "needs 'right'"),
        (["rewards.py:score", "--data", "data.jsonl", "--timeout", "nan"], "--timeout"),
        (["rewards.py:score", "--data", "data.jsonl", "--only", "both"], "--only"),
        (["rewards.py:score", "--data", "data.jsonl", "--answer-format", "x"], "{answer}"),
        (["rewards.py:score", "--data", "data.jsonl", "--cases", "data.jsonl"], "expect must be"),
    ],
)
def test_bad_input(arguments, cause):
    planted.write(*planted.SOUND["exact"])
    code, result, errors = vouchrl("audit", "grader", *arguments)
    assert code == 2 and cause in result["error"] and errors.count("\n") == 1 and not Path("audits").exists()


def train(body, *flags):
    recipe = recipes.write('data = "data.jsonl"\nreward = "rewards.py:score"')
    planted.write("sums", body, recipe.parent)
    return vouchrl("train", recipe, "--out", "run", *flags)


def test_a_fault_stops_training_before_it_starts():
    code, result, _ = train("return float(right in text)")
    assert code == 1 and "--no-audit" in result["error"] and not Path("run").exists()
    assert read_record(Path("run-audit/record.json")).predicate["verdict"] == "fail"
    assert train("return float(right in text)", "--no-audit")[0] == 0
    assert read_record(Path("run/record.json")).predicate["audit"] == {"verdict": "skipped"}


@pytest.mark.parametrize(
    ("body", "verdict", "warning"),
    [
        (planted.SOUND["format bonus"][1], "pass", ""),
        (planted.FAULTY["main thread only"][2], "fail", "does not stop this run"),
        ("return -abs(20 - len(text)) / 20", "inconclusive", "the audit is inconclusive"),
    ],
)
def test_training_goes_on_and_keeps_the_audit(body, verdict, warning):
    code, result, errors = train(body, "--stop-after-step", 1)
    assert (code, result["audit"]["verdict"]) == (0, verdict) and warning in errors
    assert "auditing" not in train(body)[2]
    assert read_record(Path("run/record.json")).predicate["audit"] == result["audit"]


def test_a_recipe_accepts_a_finding_by_name():
    recipe = recipes.write('data = "data.jsonl"\nreward = "rewards.py:score"')
    planted.write("sums", planted.FAULTY["ignores the sign"][2], recipe.parent)
    code, result, _ = vouchrl("train", recipe, "--out", "run", settings=['env.accept_findings=["sing"]'])
    assert code == 1 and '"sign"]' in result["error"]
    done = CliRunner().invoke(app, ["train", str(recipe), "--out", "run", "--set", 'env.accept_findings=["sign"]'])
    assert done.exit_code == 0 and "The audit of the reward: warnings (sign)." in done.stdout
    first = read_record(Path("run/record.json")).predicate["audit"]["findings"][0]
    assert (first["kind"], first["accepted"], first["share"]) == ("sign", True, 1.0)
    assert "accepted in the recipe" in Path("run/report.html").read_text()
    assert verify("run", regrade=True)["verdict"] == "pass"


def test_a_run_that_older_probes_passed_still_verifies(monkeypatch):
    with monkeypatch.context() as older:
        older.setattr("vouchrl.audit.findings.PROBES_VERSION", 1)
        older.setattr("vouchrl.audit.kinds.short_answers.ShortAnswers.checks", lambda _: {})
        assert train(planted.FAULTY["ignores the sign"][2])[1]["audit"]["verdict"] == "pass"
    result = verify("run", full=True)
    assert result["verdict"] == "pass" and "newer probes say fail" in " ".join(result["warnings"])
