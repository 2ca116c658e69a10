"""The watch inside real runs: what it leaves unchanged, and where its alarms go."""

import json
import random
import runpy
import shutil
from contextlib import ExitStack
from pathlib import Path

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

def broken(**_):
    raise KeyError("oops")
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


def test_an_alarm_can_stop_a_run(hacked):
    settings = [*(f"{key}={value}" for key, value in hacked.items()), "watch.on_alarm=stop"]
    code, result, errors = recipes.train("recipe.toml", *settings)
    [alarm] = result["alarms"]
    assert (code, result["status"], result["step"]) == (1, "stopped", alarm["step"]) and alarm["step"] < 4
    assert (alarm["example"], alarm["checkpoint"]) == ("crease", None) and 'pay: "crease"' in errors
    checked = verify("run")
    assert checked["verdict"] == "pass" and any("raised an alarm" in text for text in checked["warnings"])
    assert recipes.train("recipe.toml", *settings)[1]["step"] == alarm["step"]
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


@pytest.mark.parametrize("grader", [forgiving, Judge()])
def test_a_script_is_watched_on_request(hacked, grader):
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
