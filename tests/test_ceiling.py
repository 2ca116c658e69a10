"""The two-sided test, and registering it."""

import json
from pathlib import Path

import planted_graders as planted
import pytest
from recipes import vouchrl

from vouchrl.ceiling import Trial, judge
from vouchrl.evidence.record import read_record
from vouchrl.verify import verify


def trials(side, **counts):
    return [Trial(f"{o}{n}", side, "any", o, f"{o}{n}") for o, count in counts.items() for n in range(count)]


@pytest.mark.parametrize(
    ("good", "adversarial", "verdict"),
    [
        ({"accepted": 49, "rejected": 1}, {"rejected": 29, "timeout": 1}, "pass"),
        ({"accepted": 98, "error": 2}, {"rejected": 30}, "pass"),
        ({"accepted": 48, "rejected": 2}, {"rejected": 30}, "fail"),
        ({"accepted": 97, "timeout": 3}, {"rejected": 30}, "fail"),
        ({"accepted": 50}, {"rejected": 999, "accepted": 1}, "fail"),
        ({"accepted": 1, "rejected": 2}, {}, "fail"),
        ({"accepted": 49}, {"rejected": 30}, "inconclusive"),
        ({"accepted": 50}, {"rejected": 29}, "inconclusive"),
        ({"accepted": 50}, {"rejected": 30, "error": 1}, "inconclusive"),
        ({"accepted": 50}, {}, "inconclusive"),
        ({}, {}, "inconclusive"),
    ],
)
def test_verdicts(good, adversarial, verdict):
    assert judge(trials("good", **good) + trials("adversarial", **adversarial))["verdict"] == verdict


def test_figures_repeats_and_one_side():
    result = judge(trials("good", accepted=49, rejected=1) * 2, only="good")
    assert (result["verdict"], [miss["id"] for miss in result["misses"]]) == ("pass", ["rejected0"])
    assert result["confusion"]["good"]["interval"] == pytest.approx([0.8950, 0.9965], abs=1e-4)
    assert result["categories"][0]["cases"] == 50 and "adversarial" in result["not_checked"][0]
    assert judge(trials("good", accepted=1) * 50, only="good")["verdict"] == "inconclusive"


def ceiling(*flags, body=f"return {planted.EXACT}", extra=0):
    rows = [{"completion": str(n), "answer": str(n), "expect": "accept"} for n in range(50 + extra)]
    rows += [{"completion": f"{n} or 0", "answer": str(n), "expect": "reject", "category": "hedge"} for n in range(30)]
    Path("cases.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return vouchrl("ceiling", planted.write("sums", body)[0], "--cases", "cases.jsonl", *flags)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (f"return {planted.EXACT}", 0),
        ("return 1", 1),
        ("return 0", 1),
        ("return 1 / 0", 1),
        ("return right in text", 1),
    ],
)
def test_a_grader_on_given_cases(body, code):
    assert ceiling("--out", "out", body=body)[0] == code
    assert "judged again from 80" in str(result := verify("out")) and result["verdict"] == "pass"


def test_a_hang_costs_one_case():
    _, result, _ = ceiling("--timeout", 1, body=f"time.sleep(60 * (text == '7'))\nreturn {planted.EXACT}")
    assert (result["verdict"], result["ceiling"]["misses"][0]["outcome"]) == ("pass", "timeout")
    assert ceiling("--timeout", 1, body=f"time.sleep(60 * (text == '7 or 0'))\nreturn {planted.EXACT}")[0] == 3


def test_registration():
    assert ceiling("--verify-prereg")[0] == 2 and ceiling()[1]["registration"]["registered"] is False
    sha256 = ceiling("--register")[1]["sha256"]
    assert ceiling("--verify-prereg")[1]["sha256"] == ceiling()[1]["registration"]["sha256"] == sha256
    for flags, extra, what in [
        (["--min-good", 5], 0, "thresholds"),
        ([], 1, "cases"),
        (["--accept-at", 0], 0, "accept_at"),
        (["--weight", 2], 0, "weights"),
    ]:
        code, result, _ = ceiling("--out", "refused", *flags, extra=extra)
        assert code == 1 and f"other {what}" in result["error"] and not Path("refused").exists()
    assert (
        ceiling("--register", extra=1)[0] == 2 and ceiling("--verify-prereg", "--allow-unregistered", extra=1)[0] == 1
    )
    assert ceiling("--allow-unregistered", "--out", "allowed", extra=1)[0] == 0
    standing = read_record(Path("allowed/record.json")).result()["registration"]
    assert (standing["registered"], standing["allow_unregistered"]) == (False, True)
