"""Slips in users' files and flags are named, and never read as something else."""

import json
from pathlib import Path

import pytest
from recipes import vouchrl

from vouchrl.core.errors import InputError
from vouchrl.train.recipe import read_recipe
from vouchrl.triage.pack import stored_items

ITEM = {"number": 1, "title": "One", "url": "https://github.com/a/b/issues/1", "createdAt": "2024-01-01T00:00:00Z"}


@pytest.fixture(autouse=True)
def files():
    Path("rewards.py").write_text(
        "def score(completions, answer, **_): return list(map(str.__eq__, completions, answer))"
    )
    Path("export.json").write_text(json.dumps(ITEM))
    Path("export.csv").write_text("number,title\n1,One\n")
    Path("cases.jsonl").write_text('{"completion": 4.50, "expect": "accept", "answer": "4.50"}')
    Path("empty.json").touch()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("triage import export.json --pack .", "is a folder"),
        ("triage import export.json empty.json --pack pack", "is empty"),
        ("triage import export.csv --pack pack", "must be JSON"),
        ("probe --self-test --flat .", "is a folder"),
        ("ceiling rewards.py:score --cases cases.jsonl", "put it in quotes"),
    ],
)
def test_a_slip_is_named(command, cause):
    code, result, _ = vouchrl(*command.split())
    assert code == 2 and cause in result["error"] and not Path("pack").exists()


@pytest.mark.parametrize("labels", ["spam, bug", '["spam", "bug"]', '[{"name": "spam"}, {"name": "bug"}]'])
def test_a_flattened_list_is_a_list(labels):
    Path("export.json").write_text(json.dumps({**ITEM, "labels": labels, "assignees": "one"}))
    vouchrl("triage", "import", "export.json", "--pack", "pack")
    [item] = stored_items(Path("pack"))
    assert (item.labels, item.assignees, item.is_spam) == (["bug", "spam"], ["one"], True)


def test_rows_with_no_answer_are_counted():
    Path("data.csv").write_text("prompt,answer\nOne?,1\nTwo?,\nThree?,3\n")
    _, result, _ = vouchrl("audit", "grader", "rewards.py:score", "--data", "data.csv")
    assert "rows with no answer: 1 of 3" in result["not_checked"]


@pytest.mark.parametrize("form", ["{key} = 1", "[{key}]", "a = {{{key} = 1}}", "a = " + "[" * 5000], ids=range(4))
def test_a_deep_recipe(form):
    Path("recipe.toml").write_text(form.format(key="a." * 40_000 + "b"))
    with pytest.raises(InputError, match="the limit is 64 levels"):
        read_recipe(Path("recipe.toml"))


def test_a_record_with_other_line_ends_is_the_same_record():
    vouchrl("probe", "--self-test", "--out", "probe")
    record = Path("probe/record.json")
    record.write_bytes(record.read_bytes().replace(b"\n", b"\r\n"))
    assert vouchrl("verify", "probe")[0] == 0
