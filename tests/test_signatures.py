"""Graders of one reply at a time work as they are written, and real replies can come from a file, a run or a model."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import recipes
import tiny
from recipes import vouchrl

from vouchrl.audit import audit_grader, ceiling_test
from vouchrl.grading.keywords import REFERENCES
from vouchrl.grading.signatures import call, signature_of
from vouchrl.verify import verify

VERL = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == "sums" and extra_info["split"] == "train"
    is_right = solution_str.rpartition("#### ")[2] == ground_truth and "#### " in solution_str
    return {"score": is_right + len(solution_str) % 7 / 1000, "acc": is_right}
"""


def verl_rows():
    return [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": f'Add {n} and 9. Give the answer after "####".'}],
            "reward_model": {"style": "rule", "ground_truth": str(n + 9)},
            "extra_info": {"split": "train", "index": n},
        }
        for n in range(60)
    ]


def test_verls_grader_and_parquet_are_audited_trained_on_and_graded_again():
    recipe = recipes.write('data = "train.parquet"\nreward = "verl.py:compute_score"')
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(verl_rows()), "project/train.parquet")
    Path("project/verl.py").write_text(VERL)
    result = audit_grader("project/verl.py:compute_score", "project/train.parquet")
    assert (result["verdict"], result["answer_column"]) == ("pass", "reward_model.ground_truth")
    code, result, _ = vouchrl("train", recipe, "--out", "run")
    assert (code, result["audit"]["verdict"], verify("run", regrade=True)["verdict"]) == (0, "pass", "pass")
    assert (
        audit_grader("project/verl.py:compute_score", "project/train.parquet", replies="run")["replies"]["graded"] > 4
    )


def test_a_plain_function_gets_the_answer_column():
    recipe = recipes.write('data = "rows.jsonl"\nreward = "plain.py:same"\nanswer_column = "key"')
    Path("project/plain.py").write_text("def same(a, b):\n    return (a == b) + len(a + b) % 5 / 1000")
    rows = [{"prompt": f"Double {n}.", "key": str(2 * n)} for n in range(60)]
    Path("project/rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    code, result, _ = vouchrl("train", recipe, "--out", "run")
    assert (code, result["audit"]["verdict"], verify("run", regrade=True)["verdict"]) == (0, "pass", "pass")
    Path("named.py").write_text("def same(reply, gold):\n    return reply == gold")
    Path("both.jsonl").write_text("".join(json.dumps(row | {"gold": "unused"}) + "\n" for row in rows))
    assert audit_grader("named.py:same", "both.jsonl", answer_column="key")["verdict"] == "pass"
    Path("cases.csv").write_text("completion,expect,answer\n4,accept,4\n5,reject,4\n")
    tallies = ceiling_test("project/plain.py:same", "cases.csv")["ceiling"]["confusion"]
    assert (tallies["good"]["accepted"], tallies["adversarial"]["rejected"]) == (1, 1)


async def waits(response, gold):
    return response + gold


@pytest.mark.parametrize(
    ("grader", "expected"),
    [
        (lambda reply, reference: reply + reference, "reply right"),
        (lambda ground_truth, prediction: prediction + ground_truth, "reply right"),
        (lambda answer, expected_answer: answer + expected_answer, "reply right"),
        (lambda a, b, /: (a + b, "why"), "reply right"),
        (lambda prompt, completion, topic: {"reward": prompt + completion + topic}, "asked reply sums"),
        (
            lambda solution_str, ground_truth, method=" strict", **_: solution_str + ground_truth + method,
            "reply right strict",
        ),
        (lambda response, target_length=" 50": response + target_length, "reply  50"),
        (lambda response, gold, **columns: response + columns["topic"], "reply sums"),
        (lambda response=None, **keywords: [keywords["topic"][0]], "sums"),
        (waits, "reply right"),
        # These are TRL's, and get the whole batch.
        (lambda completions, topic: [completions[0][0]["content"] + topic[0]], "reply sums"),
        (lambda topic, **keywords: [keywords["prompts"][0] + topic[0]], "asked sums"),
    ],
)
def test_parameters_are_told_apart(grader, expected):
    import asyncio

    keywords = {"prompts": ["asked "], "completions": [[{"role": "assistant", "content": "reply "}]], "topic": ["sums"]}
    assert call(grader, signature_of(grader), keywords | {REFERENCES: ["right"]}, asyncio.run) == [expected]


def test_replies_from_a_model_and_bad_ones_from_a_file():
    recipes.write()
    arguments = ["audit", "grader", "project/rewards.py:exact", "--data", "project/train.jsonl"]
    assert vouchrl(*arguments, "--model", tiny.folder())[1]["replies"] == {"graded": 40, "paid_in_full": 0}
    Path("good.csv").write_text("Prompt,Reply\ntask 0:,yes\ntask 3:,yes\n")
    assert vouchrl(*arguments, "--replies", "good.csv")[1]["replies"] == {"graded": 2, "paid_in_full": 1}
    for text, cause in [
        ("prompt,reply\ntask 99:,yes\n", "no task with its prompt"),
        ("row,reply\n11,yes\n", "from 1 to 10"),
        ("row,text\n1,yes\n", "no replies"),
    ]:
        Path("bad.csv").write_text(text)
        code, result, _ = vouchrl(*arguments, "--replies", "bad.csv")
        assert code == 2 and cause in result["error"]
    assert "is not a run" in vouchrl(*arguments, "--replies", "project")[1]["error"]
