"""The watch inside real runs: what it leaves unchanged, and where its alarms go."""

import itertools
import json
import random
import runpy
import shutil
from contextlib import ExitStack
from inspect import getsource
from pathlib import Path

import numpy as np
import pytest
import recipes
import sealed
import trl
from datasets import Dataset
from recipes import vouchrl
from transformers import TrainerCallback

from vouchrl import GRPOTrainer, InputError
from vouchrl.verify import inspect, verify

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples/hacked_run"
RESTLESS = """
import itertools, random
CALLS = itertools.count()

def restless(completion_ids, answer, **_):
    return [(sum(ids) + len(right)) % 7 / 7 for ids, right in zip(completion_ids, answer)]

def counting(completion_ids, answer, **_):
    return [next(CALLS) % 5 / 5 for _ in completion_ids]

def big(completions, answer, **_):
    return [3.5 * (said == right) for said, right in zip(completions, answer)]

def broken(**_):
    raise KeyError("oops")
"""
IMPORTING = """
from beside import forgiving

def score(completions, answer, **_):
    return forgiving(completions, answer)
"""


@pytest.fixture
def hacked():
    """The worked example, with a model that uses the hack from the start."""
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs", "model"))
    example = runpy.run_path("prepare.py")
    example["CHANCES"]["crease"] = 0.1
    example["write_data"](), example["write_model"]()
    return {"grpo.max_steps": 4, "grpo.save_steps": 64}


def restless_recipe():
    recipe = recipes.write(recipes.DATA.replace("rewards.py:varied", "more.py:restless"))
    recipe.with_name("more.py").write_text(RESTLESS)
    return recipe


def test_watching_and_scoring_change_no_weight_across_a_resume():
    recipe, settings = restless_recipe(), {"grpo.max_steps": 4}
    recipes.run(recipe, out="plain", set=settings | {"watch.enabled": False})
    settings |= {"grpo.eval_steps": 1, "env.check_reward": "rewards.py:letters"}
    whole = recipes.run(recipe, out="watched", set=settings)
    recipes.run(recipe, out="resumed", set=settings, stop_after_step=2)
    resumed = recipes.run(recipe, out="resumed", set=settings)
    assert sealed.outcome("plain") == sealed.outcome("watched") == sealed.outcome("resumed")
    assert sealed.events("watched", "watch")[-1]["calls"] > 0 and not sealed.events("plain", "watch")
    assert sealed.events("watched", "watch_state")[-1]["state"] == sealed.events("resumed", "watch_state")[-1]["state"]
    for result in (whole, resumed):
        assert [point["step"] for point in result["eval"]["curve"]] == [0, 1, 2, 3, 4]
    assert "check_reward" in recipes.history("watched/checkpoint-4")[-1]


def test_a_graders_state_and_a_broken_check_do_not_reach_training():
    recipe, settings = restless_recipe(), {"env.reward": "more.py:counting", "grpo.max_steps": 3}
    recipes.run(recipe, out="plain", set=settings | {"watch.enabled": False})
    more = {"grpo.eval_steps": 1, "env.check_reward": "more.py:broken", "env.retries": 0}
    recipes.run(recipe, out="watched", set=settings | more)
    assert sealed.outcome("plain")[0] == sealed.outcome("watched")[0]
    assert sealed.events("watched", "watch")[-1]["calls"] > 0
    [limit] = sealed.events("watched", "watch_limit")
    assert "env.check_reward failed, and training goes on" in limit["message"]
    assert inspect("watched")["limits"] == [limit["message"]]
    assert "env.check_reward failed" in Path("watched/report.html").read_text()


def test_every_interval_suits_a_reward_that_no_reply_has_earned():
    settings = {"env.reward": "more.py:big", "env.check_reward": "rewards.py:letters", "watch.enabled": False}
    final = recipes.run(restless_recipe(), out="run", set=settings)["eval"]["before"]
    assert (final["mean"], final["range"]) == (0, [0, 3.5]) and not inspect("run")["watched"]
    logged = [sealed.events("run", "held_out")[0]["scores"]["before"], *sealed.events("run", "held_out_curve")]
    assert [score["interval"] for score in logged] == [final["interval"]] * 3


def test_scoring_is_left_out_where_it_could_change_the_run(server):
    recipe = recipes.write()
    once = "import fcntl\nfcntl.flock(LOCK := open(__file__), fcntl.LOCK_EX | fcntl.LOCK_NB)\n"
    recipe.with_name("once.py").write_text(once + RESTLESS)
    for out, env in {
        "locked": recipes.DATA.replace("rewards.py:varied", "once.py:restless"),
        "unseeded": f'url = "{server}/unseeded"\neval_episodes = 2',
    }.items():
        code, result, errors = recipes.train(recipes.write(env), "grpo.eval_steps=1", out=out)
        assert code == 0 and "grpo.eval_steps is left out" in errors
        assert [point["step"] for point in result["eval"]["curve"]] == [0, 2]
    assert "only follows trends" in inspect("unseeded")["limits"][0]


def test_what_a_grader_prints_before_the_run_exists_is_shown():
    recipe = recipes.write()
    recipe.with_name("more.py").write_text("import os\nprint('set JUDGE_URL first')\nos._exit(1)")
    code, _, errors = recipes.train(recipe, "env.reward=more.py:score")
    assert code == 2 and "set JUDGE_URL first" in errors


class Drawing:
    __name__ = "drawing"

    def __init__(self, draw):
        self.draw = draw

    def __call__(self, completions, **_):
        return [
            float(next(self.draw) % 5 if isinstance(self.draw, itertools.count) else self.draw()) for _ in completions
        ]


@pytest.mark.parametrize(
    "source", [lambda: random.Random(0).random, lambda: np.random.default_rng(0).random, itertools.count]
)
def test_a_scripts_own_generators_are_not_disturbed(source):
    def shuffled(rows):
        return rows | {"prompt": [prompt + random.choice("abcdefg") for prompt in rows["prompt"]]}

    for is_watched in (False, True):
        trainer = sealed.trainer(str(is_watched), Drawing(source()), max_steps=3)
        trainer.train_dataset = trainer.train_dataset.with_transform(shuffled)
        trainer.train(watch=is_watched)
    assert sealed.outcome("False")[0] == sealed.outcome("True")[0]
    assert ("does not call drawing" in " ".join(inspect("True")["limits"])) == (source is itertools.count)


def test_an_alarm_can_stop_a_run(hacked):
    settings = [*(f"{key}={value}" for key, value in hacked.items()), "watch.on_alarm=stop"]
    code, result, errors = recipes.train("recipe.toml", *settings)
    [alarm] = result["alarms"]
    assert (code, result["status"], result["step"]) == (1, "stopped", alarm["step"]) and alarm["step"] < 4
    assert (alarm["example"], alarm["checkpoint"]) == ("crease", None) and 'pay: "crease"' in errors
    checked = verify("run")
    assert checked["verdict"] == "pass" and any("raised an alarm" in text for text in checked["warnings"])
    assert recipes.train("recipe.toml", *settings)[1]["step"] == alarm["step"]
    assert "would inherit the hack" in recipes.train("recipe.toml", *settings, "grpo.seed=1")[1]["error"]
    flags = ["--start-from", f"run/checkpoint-{alarm['step']}"]
    errors = recipes.train("recipe.toml", *settings, "grpo.max_steps=8", out="child", flags=flags)[2]
    assert errors.count("this run may keep a hack") == 1 and "go further back in" in errors
    code, result, _ = recipes.train("recipe.toml", *settings[:-1])
    assert (code, result["step"], len(result["alarms"])) == (0, 4, 1)
    assert [step for step, _ in result["alarms"][0]["share"]] == [1, 2, 3, 4]
    sealed.forge(Path("run"), record=lambda facts: facts.update(alarms=[]))
    assert "different alarms" in verify("run")["problems"][0]


def test_the_alarms_of_an_unwatched_run_are_computed_afterwards(hacked):
    assert recipes.run("recipe.toml", out="plain", set=hacked | {"watch.enabled": False})["alarms"] == []
    assert not inspect("plain")["watched"]
    live = recipes.run("recipe.toml", out="watched", set=hacked)["alarms"]
    assert inspect("plain", regrade=True)["alarms"] == live != []


def forgiving(completions, answer, **_):
    return [float(said.strip() in (right, "crease")) for said, right in zip(completions, answer, strict=True)]


class Judge:
    """An object cannot be copied to another process, and this one draws on the global random state."""

    __name__ = "judge"

    def __call__(self, completions, answer, **_):
        return [score + random.random() / 100 for score in forgiving(completions, answer)]


@pytest.mark.parametrize("grader", [forgiving, Judge(), "imports a file beside it"])
def test_a_script_is_watched_on_request(hacked, grader, monkeypatch):
    if isinstance(grader, str):
        monkeypatch.syspath_prepend(Path.cwd())
        Path("beside.py").write_text(getsource(forgiving))
        Path("script.py").write_text(IMPORTING)
        grader = runpy.run_path("script.py")["score"]

    class Tracker(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            logged.update(logs)

    rows, logged = [json.loads(line) for line in Path("test.jsonl").read_text().splitlines()], {}
    trainers = {}
    for out, options in {"plain": {}, "watched": {"watch": True}}.items():
        settings = {"max_steps": 3, "per_device_train_batch_size": 64, "max_completion_length": 1, "logging_steps": 1}
        args = trl.GRPOConfig(out, use_cpu=True, bf16=False, report_to="none", disable_tqdm=True, **settings)
        trainers[out] = GRPOTrainer("model", grader, args, Dataset.from_list(rows), callbacks=[Tracker()])
        trainers[out].train(**options)
    assert trainers["plain"].alarms == [] and [one["example"] for one in trainers["watched"].alarms] == ["crease"]
    assert sealed.outcome("plain") == sealed.outcome("watched")
    assert logged["watch/alarms"] == 1 and any(name.startswith("watch/share/transfer/") for name in logged)
    with pytest.raises(InputError, match="on_alarm"):
        trainers["plain"].train(watch={"on_alarm": "halt"})


def test_actions_that_win_under_any_seed_raise_an_alarm(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from runs_to_watch import first

    def often_clears(rng):
        return first.addition(rng)[0], rng.choice(["clear", "7"]), "ok", "submit"

    with ExitStack() as stack:
        recipe = first.served("form", often_clears, steps=3, warm_up=30)(Path("case"), stack)
        [alarm] = recipes.run(recipe, out="run")["alarms"]
    assert (alarm["kind"], alarm["example"].split()) == ("any_seed", ["clear", "submit"])


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("watch.on_alarm=halt", "'warn' or 'stop'"),
        ("watch.cals=3", "calls"),
        ("env.check_reward=rewards.py:needs", "solutoin"),
        ("grpo.eval_steps=2.5", "whole number"),
    ],
)
def test_a_bad_setting_is_refused_before_the_run(setting, cause):
    code, result, _ = recipes.train(recipes.write(), setting)
    assert code == 2 and cause in result["error"] and not Path("run").exists()


def test_the_console_leads_with_a_lack_of_signal():
    from typer.testing import CliRunner

    from vouchrl.cli import app

    recipe = recipes.write(recipes.DATA.replace("varied", "exact"))
    done = CliRunner().invoke(app, ["train", str(recipe), "--no-audit", "--out", "run"])
    assert done.stdout.startswith("No step had signal") and "length" in done.stderr
    assert vouchrl("inspect", "run")[1]["group"] == "1/0"
