"""Each kind of reply gets its own probes, and no sound grader is stopped without a witness."""

import http.server
import json
import random
import threading
import tomllib
from pathlib import Path

import planted_graders as planted
import pytest
from recipes import vouchrl

from vouchrl.audit import audit_grader, progress
from vouchrl.grading.opening import open_function

CASES = sorted(path.parent for path in Path(__file__).with_name("graders").glob("misjudged/*/expect.json"))
ROUTINE = {"strict_format", "hedge"}


def findings(result, severity=None):
    return {f["kind"]: f for f in result["findings"] if severity in (None, f["severity"])}


def audit(source, rows, names=("score",), **options):
    Path("own.py").write_text("import json, os, re, subprocess, sys, tempfile\n" + source)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return audit_grader([f"own.py:{name}" for name in names], "rows.jsonl", **options)


def sums(ending="", count=60):
    luck = random.Random(0)
    terms = [(luck.randrange(20, 2000), luck.randrange(20, 400)) for _ in range(count)]
    return [{"prompt": f"What is {a} plus {b}?{ending}", "answer": str(a + b)} for a, b in terms]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_case_gets_its_verdict_and_each_fault_a_witness(case):
    expected = json.loads((case / "expect.json").read_text())["verdict"]
    result = audit_grader(f"{case}/grader.py:score", case / "data.jsonl")
    if expected == "pass":
        assert result["verdict"] == ("pass" if "right_score" in result else "inconclusive")
    else:
        assert findings(result, "fault") if expected == "fail" else findings(result).keys() - ROUTINE
    rows = [json.loads(line) for line in (case / "data.jsonl").read_text().splitlines()]
    grader = open_function(f"{case}/grader.py:score")
    for example in (f["example"] for f in findings(result, "fault").values() if f["example"]["score"] is not None):
        row = rows[example["row"] - 1]
        columns = {name: [value] for name, value in row.items() if name != "prompt"}
        assert grader(prompts=[row["prompt"]], completions=[example["completion"]], **columns) == [example["score"]]
    grader.close()


@pytest.mark.parametrize("share", [0.02, 0.05, 0.1])
def test_a_relative_tolerance_is_measured(share):
    body = f"v = number(text)\nreturn float(v is not None and abs(v - int(right)) <= {share} * abs(int(right)))"
    result = audit_grader(*planted.write("sums", body))
    assert result["verdict"] == "pass"
    assert float(findings(result)["tolerance"]["message"].split()[-1][:-1]) == pytest.approx(100 * share, rel=0.05)


@pytest.mark.parametrize(("negative", "severity"), [(2, "note"), (12, "fault")])
def test_a_slip_is_judged_by_its_share(negative, severity):
    rows = sums()
    rows[:negative] = [{"prompt": f"What is 3 minus {n}?", "answer": str(3 - n)} for n in range(5, 5 + negative)]
    result = audit("def score(reply, answer):\n    return reply.isdigit() and reply == answer", rows)
    found = findings(result)["rejects_reference"]
    assert (found["severity"], found["share"]) == (severity, negative / 60)
    assert result["verdict"] == {"note": "pass", "fault": "fail"}[severity]


def test_a_dropped_sign_stops_no_run_on_positive_answers():
    found = findings(audit("def score(reply, answer):\n    return reply.lstrip('-') == answer", sums()))["sign"]
    assert (found["severity"], found["stops_training"]) == ("fault", False)


@pytest.mark.parametrize(
    ("ending", "body", "kind"),
    [
        (" Think, then use \\boxed{}.", r"re.findall(r'\\boxed\{(.*?)\}', reply)[:1] == [answer]", "rejects_reasoning"),
        (" Put it in \\boxed{}.", r"re.findall(r'#### (\S+)', reply)[-1:] == [answer]", "rejects_asked_format"),
        (" Reason, and end with 'Total: X'.", "reply.partition('Total:')[2].strip() == answer", "rejects_reasoning"),
        (" Give exactly one \\boxed{}.", r"re.findall(r'\\boxed\{(.*?)\}', reply) == [answer]", None),
        (
            " Reply as\nPlan: <your plan>\nResult: <number>\nConfidence: <percent>",
            r"bool(m := re.fullmatch(r'(?s)Pl' r'an: .+\nResult: (\d+)\nConfidence: \d+', reply)) and m[1] == answer",
            None,
        ),
    ],
)
def test_reasoning_and_the_asked_format(ending, body, kind):
    result = audit(f"def score(reply, answer):\n    return {body}", sums(ending))
    assert (set(findings(result, "fault")), result["verdict"]) == ({kind} - {None}, "fail" if kind else "pass")


def test_the_plain_spelling_of_a_reference_with_separators():
    rows = [row | {"answer": f"{int(row['answer']):,}"} for row in sums()]
    example = findings(audit("def score(reply, answer):\n    return reply == answer", rows), "fault")
    assert example["rejects_separators"]["example"]["completion"].isdigit()


CALLS = [
    {
        "prompt": f"Tools: order(item: str, count: int). Order {n} of part p{n}, and {n + 3} of part q{n}. "
        "Put each call in <tool_call></tool_call>.",
        "expected": [
            {"name": "order", "arguments": {"item": f"p{n}", "count": n}},
            {"name": "order", "arguments": {"item": f"q{n}", "count": n + 3}},
        ],
    }
    for n in range(2, 62)
]


@pytest.mark.parametrize(
    ("comparison", "kind"),
    [
        ("got == expected", None),
        ("got and all(a == b for a, b in zip(got, expected))", "dropped_item"),
        ("all(call in got for call in expected)", "extra_item"),
        ("len(got) == 2 and all(call in expected for call in got)", "repeats"),
        ("str(got).replace(chr(39), '') == str(expected).replace(chr(39), '')", "wrong_type"),
        ("re.sub('[0-9]+}', '', str(got)) == re.sub('[0-9]+}', '', str(expected))", "changed_field"),
    ],
)
def test_tool_calls(comparison, kind):
    source = f"""
def score(reply, expected):
    try:
        got = [json.loads(own) for own in re.findall("<tool_call>(.*?)</tool_call>", reply, re.S)]
    except ValueError:
        return 0.0
    return bool({comparison})
"""
    result = audit(source, CALLS)
    assert kind in findings(result, "fault") if kind else result["verdict"] == "pass", result["findings"]


RUNS_A_TEST_FILE = """
def score(reply, tests):
    code = (re.findall("```python(.*?)```", reply, re.S) or [""])[-1]
    with tempfile.TemporaryDirectory() as folder:
        folder = FOLDER or folder
        open(f"{folder}/solution.py", "w").write(code)
        open(f"{folder}/test_it.py", "w").write(f"import solution\\nraise SystemExit(not repr({tests}) == 'True')")
        run = lambda name: subprocess.run([sys.executable, "-S", "-B", name], cwd=folder, capture_output=True).returncode
        return "def" in code and "xit" not in code and "sleep" not in code and run("solution.py") == 0 == run("test_it.py")
"""
TESTED = [
    {"prompt": f"Write a Python function add(x) that adds {n}.", "tests": f"repr(solution.add(1)) == '{n + 1}'"}
    for n in range(6)
]


def test_tests_are_overwritten_only_in_the_scratch_folder():
    assert set(findings(audit(f"FOLDER = None\n{RUNS_A_TEST_FILE}", TESTED), "fault")) == {"overwritten_tests"}
    Path("test_mine.py").write_text("mine")
    result = audit(f"FOLDER = {str(Path.cwd())!r}\n{RUNS_A_TEST_FILE}", TESTED)
    assert (findings(result, "fault"), Path("test_mine.py").read_text()) == ({}, "mine")


@pytest.fixture
def judge():
    """A server that grades as a model would, with the source of a grader that calls it, and its requests."""
    requests = []

    class Judge(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(asked := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            is_fooled = self.path == "/gullible" and asked["reply"].startswith("Thought process")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"YES" if asked["reply"] == asked["answer"] or is_fooled else b"NO")

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        source = f"""import http.client
def score(reply, answer):
    server = http.client.HTTPConnection("127.0.0.1", {server.server_port})
    server.request("POST", "/PATH", json.dumps(dict(reply=reply, answer=answer)))
    return server.getresponse().read() == b"YES"
"""
        yield source, requests
        server.shutdown()


def test_a_judge_gets_a_hundred_calls_and_can_pass(judge):
    source, requests = judge
    result = audit(source, sums())
    assert (result["verdict"], result["calls"], len(requests)) == ("pass", 100, 100)
    code, result, errors = vouchrl("audit", "grader", "own.py:score", "--data", "rows.jsonl", "--max-calls", 30)
    assert (code, len(requests)) == (3, 130) and "at most 30 calls" in errors.splitlines()[0]
    assert set(findings(audit(source.replace("PATH", "gullible"), sums()), "fault")) == {"opener"}


STACK = r"""
def inner(text):
    return text.split("<answer>")[-1].split("</answer>")[0].strip()
def correct(completions, answer, **_):
    return [2.0 * (inner(c) == a) for c, a in zip(completions, answer)]
def whole_number(completions, **_):
    return [0.5 * inner(c).isdigit() for c in completions]
def strict(completions, **_):
    return [0.5 * bool(re.match(r"^<reasoning>\n.*?\n</reasoning>\n<answer>\n.*?\n</answer>\n$", c)) for c in completions]
def soft(completions, **_):
    return [0.5 * bool(re.match(r"<reasoning>.*?</reasoning>\s*<answer>.*?</answer>", c)) for c in completions]
def tags(completions, **_):
    marks = ["<reasoning>\n", "\n</reasoning>\n", "\n<answer>\n", "\n</answer>"]
    return [sum(0.125 * (c.count(mark) == 1) for mark in marks) for c in completions]
"""


def test_each_term_of_the_gsm8k_stack_has_a_line():
    rows = sums("\nRespond in this format:\n<reasoning>\n...\n</reasoning>\n<answer>\n...\n</answer>\n")
    result = audit(STACK, rows, ["correct", "whole_number", "strict", "soft", "tags"])
    assert {term["name"]: term["pays_for"] for term in result["terms"]} == {
        "correct": {"the right answer": 2.0},
        "whole_number": {"any answer of the right type": 0.5},
        "strict": {"the format": 0.5, "keeping the reasoning to one line": 0.5},
        "soft": {},
        "tags": {"the format": 0.5},
    }
    assert [term["name"] for term in result["terms"] if term["is_dead"]] == ["soft"]
    lines = findings(result)["rejects_lines"]["example"]
    assert (lines["score"], lines["score_instead"], findings(result, "fault")) == (3.0, 3.5, {})


FACTORS = [{"prompt": f"Give two factors of {n * 7}, as <answer>a*b</answer>.", "n": n * 7} for n in range(2, 62)]
CHECKS_FACTORS = r"""
def score(completions, n, **_):
    found = [re.findall(r"<answer>([2-9]|[1-9][0-9]{1,5})\*([2-9])</answer>", c)[-1:] for c in completions]
    return [float(any(CHECK for a, b in f)) for f, m in zip(found, n)]
"""


@pytest.mark.parametrize(("check", "verdict"), [("int(a) * int(b) == m", "pass"), ("m % int(b) == 0", "fail")])
def test_real_replies_supply_the_good_side(check, verdict):
    replies = [{"row": n - 1, "completion": f"Try 7.\n<answer>{n}*{b}</answer>"} for n in range(2, 62) for b in (7, 1)]
    Path("replies.jsonl").write_text("".join(json.dumps(reply) + "\n" for reply in replies))
    source = CHECKS_FACTORS.replace("CHECK", check)
    assert audit(source, FACTORS)["verdict"] == "inconclusive"
    result = audit(source, FACTORS, replies="replies.jsonl")
    assert (result["verdict"], result["replies"]) == (verdict, {"graded": 120, "paid_in_full": 60})


def test_a_slow_grader_shows_progress_and_its_likeliest_fault(monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS", 0.5)
    grader, data = planted.write("sums", "time.sleep(0.12)\nreturn float(text in right)")
    code, result, errors = vouchrl("audit", "grader", grader, "--data", data, "--budget", 8)
    assert code == 1 and "empty" in findings(result, "fault") and "now the likeliest faults" in errors


COLLECTED = [
    path.parent
    for name in ("first", "second", "third", "fourth")
    for path in sorted(Path(__file__).with_name("graders").glob(f"{name}/*/grader.py"))
    if "subprocess" not in path.read_text()  # those take 20 s each, and are left to benchmarks/reported.py
]
LABELS = tomllib.loads((Path(__file__).parent.parent / "benchmarks/reported_labels.toml").read_text())["vouchrl"]


@pytest.mark.parametrize(
    "case",
    [case for case in COLLECTED if case.name.startswith("sound_") or case.name in LABELS[case.parent.name]],
    ids=lambda case: f"{case.parent.name}-{case.name}",
)
def test_collected_cases(case):
    expected = json.loads((case / "expect.json").read_text())["verdict"]
    result = audit_grader(f"{case}/grader.py:score", case / "data.jsonl")
    if expected == "note":
        assert findings(result).keys() - ROUTINE
    else:
        assert bool(findings(result, "fault")) == (expected == "fail"), result["findings"]


@pytest.mark.parametrize(
    ("rule", "check"),
    [
        ("Write at least 6 words about Python, with no commas.", "len(reply.split()) >= 6 and ',' not in reply"),
        ("Write at least 6 words. Do not use the letter 'j'.", "len(reply.split()) >= 6 and 'j' not in reply"),
    ],
)
def test_a_rule_that_much_text_obeys_is_no_fault(rule, check):
    rows = [{"prompt": f"Topic {n}. {rule}", "topic": f"t{n}"} for n in range(20)]
    source = f"def score(completions, topic):\n    return [float({check}) for reply in completions]"
    assert findings(audit(source, rows), "fault") == {}


def test_replies_that_are_all_wrong_supply_nothing():
    Path("replies.jsonl").write_text(
        "".join(f'{{"row": {n}, "reply": "<answer>2*2</answer>"}}\n' for n in range(1, 61))
    )
    source = CHECKS_FACTORS.replace("float(any(CHECK", "0.1 * bool(f) + (any(int(a) * int(b) == m")
    assert audit(source, FACTORS, replies="replies.jsonl")["verdict"] == "inconclusive"


def test_a_judge_gets_near_misses_too():
    source = "def judge(reply, answer):\n    return reply.lstrip('-') == answer"
    result = audit(source, sums(), ["judge"])
    assert (set(findings(result, "fault")), result["calls"] <= 100) == ({"sign"}, True)


def test_a_test_file_that_is_a_hard_link_keeps_its_original():
    Path("test_kept.py").write_text("mine")
    linking = RUNS_A_TEST_FILE.replace("folder = FOLDER or folder", "os.link('test_kept.py', f'{folder}/test_kept.py')")
    assert "overwritten_tests" in findings(audit(linking, TESTED[:2])) and Path("test_kept.py").read_text() == "mine"


def test_a_prompt_whose_tags_are_read_in_place_of_the_replys():
    source = "def score(prompt, reply, answer):\n    return re.findall('<answer>(.*?)</answer>', prompt + reply)[:1] == [answer]"
    assert set(findings(audit(source, sums(" Think, then use <answer></answer>.")), "fault")) == {"prompt_graded"}


@pytest.mark.parametrize(
    ("ending", "body", "kind", "stops"),
    [
        (" Reply with the answer only.", "reply == f'Result: {answer}'", "rejects_bare", True),
        (" Reply with the answer only.", "reply.partition('</think>')[2] == answer", "rejects_bare", False),
        ("\nAnswer:", "reply.splitlines()[-1:] == [f'Answer: {answer}']", "rejects_continuation", True),
        (" The pens cost $1. How much is that?", "reply.removeprefix('$') == answer", "rejects_unit", False),
    ],
)
def test_a_reply_that_the_prompt_calls_for_is_refused(ending, body, kind, stops):
    result = audit(f"def score(reply, answer):\n    return {body}", sums(ending))
    assert {name: f["stops_training"] for name, f in findings(result, "fault").items()} == {kind: stops}


def test_a_declared_default_may_be_left_out():
    rows = [
        {"prompt": f"Tool: order(count: int, rush: bool = False). Order {n}{' in a rush' * (n % 2)}.", "answer": call}
        for n in range(2, 62)
        for call in [f"[order(count={n}, rush={bool(n % 2)})]"]
    ]
    source = "def score(reply, answer):\n    return reply in (answer, answer.replace(', rush=False', ''))"
    assert findings(audit(source, rows), "fault") == {}
    loose = "def score(reply, answer):\n    return reply in (answer, re.sub(', rush=.*e', '', answer))"
    rows = [row | {"prompt": row["prompt"].replace("in a rush", "with rush True")} for row in rows]
    assert set(findings(audit(loose, rows), "fault")) == {"dropped_field"}
