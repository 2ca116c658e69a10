"""`inspect` and `compare`, and the held-out scores that they show."""

import itertools
import json
import random
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import recipes
from recipes import vouchrl
from typer.testing import CliRunner

from vouchrl.cli import app
from vouchrl.core.stats import mean_interval
from vouchrl.train.rollouts.pass_at import pass_at
from vouchrl.verify import inspect

TRAP = 'é ,"step":9,"task":1}\n\x1b[2J [bold]'


def test_each_filter_finds_what_reading_the_whole_ledger_finds():
    recipe = recipes.write()
    rows = [{"prompt": f"task {n}: {TRAP * (n % 2)}", "answer": "yes"} for n in range(4)]
    recipe.with_name("train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipes.run(recipe, out="run", set={"grpo.max_steps": 5})
    ledger = Path("run/ledger/episodes.jsonl")
    every = [json.loads(line) for line in ledger.read_text().splitlines()]
    with ledger.open("a") as file:  # a step that is being written
        file.write(json.dumps(every[0] | {"step": 6}, sort_keys=True, separators=",:") + '\n{"actions":[],"adv')
    middle = statistics.median_low(row["reward"] for row in every)
    for options, matches in [
        *(({"step": step}, lambda row, step=step: row["step"] == step) for step in range(8)),
        ({"task": 1}, lambda row: row["task"] == 1),
        ({"group": "3/1"}, lambda row: (row["batch"], row["group"]) == (3, 1)),
        ({"min_reward": middle}, lambda row: row["reward"] >= middle),
        ({"max_reward": middle, "step": 2}, lambda row: row["reward"] <= middle and row["step"] == 2),
        ({"text": TRAP}, lambda row: row["task"] % 2),
        ({"text": "assistant"}, lambda row: False),
    ]:
        found = inspect("run", limit=99, **options)["episodes"]
        assert [row["id"] for row in found] == [row["id"] for row in every if matches(row)], options
    assert inspect("run", task=1, limit=2)["more"]
    for flags in (["--task", "1"], ["--group", next(row["id"][:-2] for row in every if row["task"] == 1)]):
        printed = CliRunner().invoke(app, ["inspect", "run", *flags]).stdout
        assert "[bold]" in printed and "\x1b" not in printed
    for flags in (["--group", "3"], ["--limit", 0], ["--reward", "a.py:b"]):
        assert vouchrl("inspect", "run", *flags)[0] == 2
    assert vouchrl("inspect", "project")[0] == 2
    code = "import sys, vouchrl.verify as v; v.inspect('run'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_compare_pairs_the_held_out_tasks():
    recipe = recipes.write()
    for out, settings in {"a": {}, "b": {"grpo.learning_rate": 0.1}, "c": {"env.reward": "rewards.py:letters"}}.items():
        recipes.run(recipe, out=out, set=settings)
    _, result, _ = vouchrl("compare", "a", "b")
    scores = [
        [json.loads(line)["reward"] for line in Path(run, "ledger/held-out-after.jsonl").read_text().splitlines()]
        for run in "ab"
    ]
    paired = result["held_out"]
    assert list(result["settings"]) == ["grpo.learning_rate"] and paired["tasks"] == 10
    assert paired["difference"] == pytest.approx(statistics.fmean(scores[1]) - statistics.fmean(scores[0]))
    assert paired["interval"][0] < paired["difference"] < paired["interval"][1] and paired["difference"]
    code, result, _ = vouchrl("compare", "a", "c")
    assert code == 3 and "different rewards" in result["undecided"][0]
    Path("b/ledger/held-out-after.jsonl").write_text("")
    assert vouchrl("compare", "a", "b")[0] == 1


def test_an_interval_suits_a_reward_that_was_never_earned():
    recipe = recipes.write(recipes.DATA.replace("varied", "exact"))
    _, result, _ = vouchrl("eval", recipe, "--samples", 3, settings=["grpo.reward_weights=[3.5]"])
    assert (result["mean"], result["range"], result["solved_at"]) == (0, [0, 3.5], 3.5)
    assert result["interval"] == pytest.approx([0, 3.5 * mean_interval([0] * 10)[1]])
    assert result["pass_at"] == {"1": 0, "2": 0, "3": 0}
    settings = ["grpo.num_generations_eval=4", "env.reward=rewards.py:varied"]
    shares = list(vouchrl("eval", recipe, "--solved-at", 0.7, settings=settings)[1]["pass_at"].values())
    assert 0 < shares[0] < shares[1] < shares[3] <= 1
    assert [vouchrl("eval", recipe, *flags)[0] for flags in (["--samples", 0], ["--solved-at", 1])] == [2, 2]


@pytest.mark.parametrize("chances", [(0.9, 0.08, 0.02), (0.3, 0.4, 0.3), (0.02, 0.96, 0.02)])
def test_intervals_cover_the_mean_of_a_wide_reward(chances):
    rng, levels = random.Random(0), (0, 0.5, 3.5)
    truth = sum(level * chance for level, chance in zip(levels, chances, strict=True))
    intervals = [mean_interval(rng.choices(levels, chances, k=16), (0, 3.5)) for _ in range(400)]
    assert statistics.fmean(low <= truth <= high for low, high in intervals) > 0.92


def test_pass_at_k_counts_the_subsets_with_a_solution():
    rewards = [[1, 0, 0, None, 0.5], [0, 0, 0, 0, 0], [1, 1, 0, 1, 0]]
    for k, share in pass_at(rewards, 1).items():
        subsets = [1 in chosen for own in rewards for chosen in itertools.combinations(own, int(k))]
        assert share == pytest.approx(statistics.fmean(subsets))
