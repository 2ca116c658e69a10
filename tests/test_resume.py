"""Stopped and resumed equals unbroken, and what would make it differ is refused."""

import functools
import json
import logging
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import recipes
import sealed
import tiny
import torch
import trl
import twins
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from sealed import events, outcome, train
from transformers import AutoModelForCausalLM, TrainerCallback

import vouchrl
from vouchrl.train import discover_resume_checkpoint, validate_checkpoint
from vouchrl.verify import verify

SETTINGS = {
    "past-the-first-epoch": {"max_steps": 8},
    "inside-a-batch": {"steps_per_generation": 3, "per_device_train_batch_size": 4, "max_steps": 8},
    "iterations": {
        "num_iterations": 2,
        "steps_per_generation": 2,
        "per_device_train_batch_size": 4,
        "loss_type": "bnpo",
    },
    "short-last-step": {"steps_per_generation": 1, "gradient_accumulation_steps": 2},
    "synced-reference": {"beta": 0.2, "sync_ref_model": True, "ref_model_sync_steps": 2, "num_iterations": 2},
    "lora": {"adapter": {}, "beta": 0.2, "steps_per_generation": 2, "warmup_steps": 2},
    "dropout": {"adapter": {"lora_dropout": 0.3}, "disable_dropout": False, "rewards": sealed.restless},
    "adaptive-entropy": {"use_adaptive_entropy": True, "entropy_target": 9.0},
    "bf16": {"bf16": True, "adapter": {}},
    "experts": {"model": "mixtral"},
    "general-tier": {"model": "gpt2", "num_iterations": 2},
    "trls-path": {"model": "gpt2", "num_iterations": 2, "generation_kwargs": {"typical_p": 0.9}},
}


def settings_of(name):
    return SETTINGS[name] | ({"model": tiny.folder(SETTINGS[name]["model"])} if "model" in SETTINGS[name] else {})


@pytest.mark.parametrize("name", SETTINGS)
def test_every_stopping_point(name):
    settings = settings_of(name)
    steps = train("unbroken", **settings).state.global_step
    for stop in range(1, steps):
        assert train(f"once-{stop}", how={"stop_after_step": stop}, **settings).state.global_step == stop
        assert len(train(f"once-{stop}", **settings).watch.gradients) == steps - stop
        assert outcome(f"once-{stop}") == outcome("unbroken"), stop
    assert verify("once-1")["verdict"] == "pass"


def test_the_data_order_is_stock_trls():
    seen = {}
    for kind in (trl.GRPOTrainer, vouchrl.GRPOTrainer):
        order = seen[kind] = []
        train(kind.__module__, lambda prompts, order=order, **_: order.extend(prompts) or [0.0] * 8, kind=kind)
    assert seen[trl.GRPOTrainer] == seen[vouchrl.GRPOTrainer] and len(seen[trl.GRPOTrainer]) == 48


def test_a_streamed_data_set():
    def run(out, **how):
        data = Dataset.from_dict({"prompt": [f"task {n}" for n in range(8)]}).to_iterable_dataset()
        args = twins.config(output_dir=out, max_steps=6, per_device_train_batch_size=8, max_completion_length=4)
        vouchrl.GRPOTrainer(tiny.folder(), sealed.varied, args, data).train(**how)

    run("unbroken")
    for stop in (2, 4, 5, 6):
        run("run", stop_after_step=stop)
    assert outcome("run") == outcome("unbroken")


def test_a_remote_environment_at_every_stopping_point_and_at_another_address(server):
    recipe = recipes.write(f'url = "{server}/say"\neval_episodes = 2')
    settings = ["grpo.max_steps=4", "grpo.num_iterations=2"]
    whole = recipes.train(recipe, *settings, out="unbroken")[1]
    for stop in (1, 2, 3):
        code, result, _ = recipes.train(recipe, *settings, out=f"run-{stop}", flags=["--stop-after-step", stop])
        assert (code, result["step"], result["status"]) == (0, stop, "stopped")
        result = recipes.train(recipe, *settings, out=f"run-{stop}", flags=["--gym-url", f"{server}/three"])[1]
        assert [result[key] for key in ("weights_sha256", "eval")] == [whole[key] for key in ("weights_sha256", "eval")]
    assert events("run-1", "resume")[0]["changes"]["env.url"] == [f"{server}/say", f"{server}/three"]


@pytest.mark.parametrize(
    ("route", "message"), [("inverted", "env.behaviour"), ("subtle", "earns"), ("move", "env.schema")]
)
def test_another_environment_is_refused(server, route, message):
    recipe = recipes.write(f'url = "{server}/say"\neval_episodes = 0')
    recipes.run(recipe, out="run", stop_after_step=1)
    with pytest.raises(vouchrl.VouchError, match=message):
        recipes.run(recipe, f"{server}/{route}", out="run")


def test_a_server_that_ignores_seeds_resumes_and_cannot_be_regraded(server):
    recipe = recipes.write(f'url = "{server}/unseeded"\neval_episodes = 0')
    recipes.run(recipe, out="run", stop_after_step=1)
    assert recipes.run(recipe, out="run")["step"] == 2
    assert json.loads(Path("run/plan.json").read_text())["env"]["identity"]["repeatable"] is False
    result = verify("run", regrade=True)
    assert result["verdict"] == "inconclusive" and "ignores seeds" in result["undecided"][0]


def test_thirty_kills():
    """With refill, rest, early grading, packed weights and reused prompts."""
    killer = [sys.executable, "-Xpreloaded", Path(__file__).with_name("killer.py")]
    recipe = recipes.write(f'system_prompt = "Be brief."\n{recipes.ALL_ON}', tiny.folder(released=True))
    subprocess.run([*killer, recipe], check=True, timeout=900)
    print(kills := json.loads(Path("kills.json").read_text()))
    assert kills["during_saves"] >= 3 and outcome("killed") == outcome("unbroken")
    assert verify("killed", full=True)["verdict"] == "pass"


def scaled(factor):
    return lambda **keywords: [factor * score for score in sealed.varied(**keywords)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rate": 0.002}, "grpo.learning_rate was 0.001 and is now 0.002"),
        ({"temperature": 0.9}, "grpo.temperature"),
        ({"num_generations": 2}, "grpo.num_generations"),
        ({"seed": 7}, "grpo.seed"),
        ({"max_steps": 9}, "grpo.max_steps was 6 and is now 9; pass --extend"),
        ({"prompts": [f"task {number}" for number in range(1, 7)]}, "data is different"),
        ({"rewards": scaled(2)}, "reward.<lambda> is different"),
        ({"adapter": {}}, "lora"),
        ({"model": "qwen2"}, "model.config"),
    ],
)
def test_a_change_that_would_alter_training_is_named_and_touches_nothing(change, message):
    train("run", scaled(1), how={"stop_after_step": 2})
    change = change | ({"model": tiny.folder(change["model"])} if "model" in change else {})
    with pytest.raises(vouchrl.VouchError, match=message):
        train("run", **{"rewards": scaled(1)} | change)
    assert verify("run")["verdict"] == "pass"


class Counting:
    def __init__(self, scale):
        self.scale, self.calls = scale, 0

    def __call__(self, completions, **_):
        self.calls += 1
        return [self.scale * len(text) for text in completions]


def test_a_grader_is_bound_by_its_constants_and_not_by_its_own_state(monkeypatch):
    graders = [counting := Counting(1), functools.partial(sealed.varied, unused=1)]
    train("run", graders, how={"stop_after_step": 1})
    assert counting.calls and train("run", graders, how={"stop_after_step": 2}).state.global_step == 2
    with pytest.raises(vouchrl.VouchError, match=r"reward\.Counting"):
        train("run", [Counting(2), graders[1]])
    monkeypatch.setattr(sealed, "MODULUS", 13)
    with pytest.raises(vouchrl.VouchError, match=r"reward\.varied"):
        train("run", graders)


@pytest.mark.parametrize(("file", "message"), [("helper.py", "reward.varied"), ("train.jsonl", "data is different")])
def test_a_recipes_files_are_bound_by_content_and_not_by_place(file, message):
    recipe = recipes.write()
    Path("project/helper.py").write_text("UNUSED = 1\n")
    Path("project/rewards.py").write_text("import helper\n" + recipes.REWARDS)
    whole = recipes.run(recipe, out="unbroken")
    recipes.run(recipe, out="run", stop_after_step=1)
    shutil.copytree("project", "moved")
    shutil.copytree(tiny.folder(), "moved/model")
    Path("project", file).write_text(Path("project", file).read_text().replace("1", "2"))
    with pytest.raises(vouchrl.VouchError, match=message):
        recipes.run(recipe, out="run")
    Path("run").rename("elsewhere")
    result = recipes.run("moved/recipe.toml", out="elsewhere", set={"model": "model", "grpo.logging_steps": 2})
    assert result["weights_sha256"] == whole["weights_sha256"]
    assert {"model.source", "env.data", "grpo.logging_steps"} <= events("elsewhere", "resume")[0]["changes"].keys()


def test_extending_a_run_is_recorded_and_replays():
    train("unbroken", max_steps=8, lr_scheduler_type="constant")
    for out, schedule in [("constant", "constant"), ("linear", "linear")]:
        train(out, max_steps=4, lr_scheduler_type=schedule)
        train(out, max_steps=8, lr_scheduler_type=schedule, how={"extend": True, "stop_after_step": 6})
        train(out, max_steps=8, lr_scheduler_type=schedule)
        assert events(out, "resume")[0]["changes"]["grpo.max_steps"] == [4, 8]
        assert verify(out, replay="all")["verdict"] == "pass"
    assert outcome("constant")[0] == outcome("unbroken")[0]
    with pytest.raises(vouchrl.VouchError, match="max_steps was 8 and is now 7"):
        train("linear", max_steps=7, how={"extend": True})


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: flip(folder / "model.safetensors"), "model.safetensors was changed"),
        (lambda folder: (folder / "optimizer.pt").unlink(), "optimizer.pt is missing"),
        (lambda folder: (folder / "rng_state.pth").unlink(), "rng_state.pth is missing"),
        (lambda folder: (folder / "seal.json").unlink(), "seal.json is missing"),
        (lambda folder: flip(folder / "seal.json"), "seal.json is damaged"),
        (lambda folder: os.truncate(file := folder.parent / "ledger/steps.jsonl", file.stat().st_size - 5), "ledger"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name_and_passed_over_otherwise(spoil, message, caplog):
    train("unbroken")
    train("run", how={"stop_after_step": 5})
    assert validate_checkpoint("run", "checkpoint-5", expected_step=5) == discover_resume_checkpoint("run")
    spoil(Path("run/checkpoint-5"))
    with pytest.raises(vouchrl.VouchError, match=message):
        train("run", how={"resume_from_checkpoint": "run/checkpoint-5"})
    assert discover_resume_checkpoint("run") == Path("run/checkpoint-3")
    with caplog.at_level(logging.WARNING, "vouchrl"):
        train("run")
    assert "passed over" in caplog.text and message in events("run", "resume")[0]["passed_over"][0]
    assert outcome("run") == outcome("unbroken") and verify("run")["verdict"] == "pass"
    assert Path("run/set-aside/1/checkpoint-5").is_dir()


def test_validating_checkpoints():
    train("run")
    train("other", seed=1)
    assert discover_resume_checkpoint("nowhere") is None
    with pytest.raises(vouchrl.VouchError, match="of step 3, not 4"):
        validate_checkpoint("run", "run/checkpoint-3", expected_step=4)
    with pytest.raises(vouchrl.VouchError, match=r"another plan\.json"):
        validate_checkpoint("run", "other/checkpoint-3")
    Path("run/checkpoint-3").rename("run/checkpoint-9")
    with pytest.raises(vouchrl.VouchError, match="another checkpoint's"):
        validate_checkpoint("run", "checkpoint-9")


def test_resuming_from_an_older_checkpoint_here_or_in_a_new_folder():
    train("run")
    whole = outcome("run")
    for out in ("fork", "run"):
        assert len(train(out, how={"resume_from_checkpoint": "run/checkpoint-3"}).watch.gradients) == 3
        assert outcome(out) == whole and verify(out)["verdict"] == "pass"


def test_a_finished_run_takes_no_further_step():
    trainer = train("run", max_steps=4)
    whole = outcome("run")
    trainer.train()
    assert not train("run", max_steps=4).watch.gradients and outcome("run") == whole
    assert len(trainer.watch.gradients) == 4 and verify("run")["verdict"] == "pass"


def test_an_unseeded_adapter_that_the_script_made():
    def model():
        torch.seed()
        return get_peft_model(AutoModelForCausalLM.from_pretrained(tiny.folder()), LoraConfig(task_type="CAUSAL_LM"))

    train("run", model=model(), beta=0.1, how={"stop_after_step": 2})
    train("run", model=model(), beta=0.1)
    assert verify("run", replay="all")["verdict"] == "pass"


def test_pruning_keeps_the_chain_and_the_best():
    train("run", save_steps=1, save_total_limit=2)
    assert sorted(path.name for path in Path("run").glob("checkpoint-*")) == ["checkpoint-5", "checkpoint-6"]
    result = verify("run", replay="all")
    assert result["verdict"] == "pass" and "4 pruned checkpoints" in str(result["not_checked"])

    data = Dataset.from_dict({"prompt": [f"task {n}" for n in range(4)]})
    args = twins.config(
        output_dir="best", max_steps=4, per_device_train_batch_size=8, max_completion_length=4, save_strategy="steps",
        save_steps=1, save_total_limit=2, eval_strategy="steps", eval_steps=1, load_best_model_at_end=True,
        metric_for_best_model="eval_loss",
    )  # fmt: skip
    trainer = vouchrl.GRPOTrainer(tiny.folder(), sealed.varied, args, data, data)
    trainer.train()
    assert Path(trainer.state.best_model_checkpoint).is_dir() and verify("best")["verdict"] == "pass"


class At(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            self.action()


def train_with(step, action, **settings):
    trainer = sealed.trainer("run", **settings)
    trainer.add_callback(At(step, action))
    trainer.train()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_seals_a_checkpoint_and_exits(number):
    with pytest.raises(SystemExit) as stop:
        train_with(2, lambda: os.kill(os.getpid(), number))
    assert stop.value.code == 128 + number and discover_resume_checkpoint("run").name == "checkpoint-2"
    assert verify("run")["verdict"] == "pass"
    train("run")
    train("unbroken")
    assert outcome("run") == outcome("unbroken")


def test_a_second_process_is_refused_and_the_first_stops_on_sigterm():
    recipe = recipes.write()
    command = [
        sys.executable,
        "-m",
        "vouchrl",
        "train",
        recipe,
        "--out",
        "run",
        "--set",
        "grpo.max_steps=100000",
        "--json",
        "--no-audit",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as first:
        try:
            assert any(line.startswith("step ") for line in first.stderr)
            code, result, _ = recipes.train(recipe, "grpo.max_steps=100000")
            assert code == 2 and "in use by another process" in result["error"]
            assert verify("run")["verdict"] == "inconclusive"
            first.terminate()
            assert json.loads(first.communicate(timeout=120)[0])["exit_code"] == first.returncode == 143
        finally:
            first.kill()
    assert discover_resume_checkpoint("run") and verify("run")["verdict"] == "pass"


@pytest.mark.parametrize("room", [1_000, 50_000, 200_000], ids=["ledger", "weights", "optimiser"])
def test_a_full_disk_loses_nothing_that_was_sealed(room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(vouchrl.Fault, match="no room"):
            train_with(6, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1])), logging_steps=100)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert discover_resume_checkpoint("run").name == "checkpoint-3"
    train("run")
    train("unbroken")
    assert outcome("run") == outcome("unbroken") and verify("run")["verdict"] == "pass"


def test_a_wandb_run_continues(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    names = []
    for how in ({"stop_after_step": 2}, {}):
        try:
            train("run", report_to="wandb", how=how)
            names.append(wandb.run.id)
        finally:
            wandb.finish()
    assert names[0] == names[1]


def test_a_scripts_folder_may_hold_its_own_files_and_get_more():
    Path("run").mkdir()
    Path("run/notes.txt").write_text("mine")
    trainer = train("run")
    trainer.save_model()
    trainer.save_model("run/final")
    trainer.save_state()
    result = verify("run")
    assert result["verdict"] == "pass" and "notes.txt" in str(result["not_checked"])
    train("stock", kind=trl.GRPOTrainer)
    with pytest.raises(vouchrl.VouchError, match="other work"):
        train("stock")


def test_a_run_without_checkpoints_is_set_aside_by_the_next():
    for rate in (0.1, 0.2):
        train("run", save_strategy="no", learning_rate=rate, max_steps=1)
    assert json.loads(Path("run/set-aside/1/plan.json").read_text())["grpo"]["learning_rate"] == 0.1
    assert verify("run")["verdict"] == "pass" and verify("run", replay="all")["verdict"] == "inconclusive"


def test_no_secret_enters_the_folder(server, monkeypatch):
    secret = "hf_0123456789abcdef"
    monkeypatch.setenv("JUDGE_API_KEY", secret[::-1])
    settings = [f"grpo.hub_token={secret}", f"grpo.model_init_kwargs.token={secret}", "grpo.beta=0.1"]
    recipe = recipes.write(lora="")
    Path("project/rewards.py").write_text(f'API_KEY = "{secret.upper()}"\nK = "{secret[::-1]}"\n{recipes.REWARDS}')
    assert recipes.train(recipe, *settings, out="runs/data")[0] == 0
    recipe = recipes.write(f'url = "{server}/say"\neval_episodes = 0\nreset = {{ api_key = "{secret}" }}')
    assert recipes.train(recipe, out="runs/server")[0] == 0
    api_key = secret
    train("runs/script", lambda **keywords: api_key and sealed.varied(**keywords), hub_token=secret)
    for file in (path for path in Path("runs").rglob("*") if path.is_file()):
        assert not any(form.encode() in file.read_bytes() for form in (secret, secret.upper(), secret[::-1])), file


def test_launching_again_signs_nothing_that_was_changed():
    train("run").save_model()
    flip(Path("run/model.safetensors"))
    Path("run/late.txt").touch()
    Path("run/log.jsonl").write_text("")
    again = train("run")
    assert verify("run")["problems"] == ["model.safetensors was changed"] and "late.txt" not in again.record.files
    assert events("run", "resume")[0]["altered"] == ["log.jsonl"]
    again.save_model()
    assert verify("run")["verdict"] == "pass"


@pytest.mark.parametrize("again", [{"max_steps": 7, "how": {"extend": True}}, {"save_only_model": True}], ids=str)
def test_a_saved_model_is_set_aside_once_it_is_out_of_date(again):
    train("run", save_only_model="save_only_model" in again).save_model()
    trainer = train("run", **again)
    assert Path("run/set-aside/1/model.safetensors").exists() and not Path("run/model.safetensors").exists()
    trainer.save_model()
    assert "model.safetensors" in trainer.record.files and verify("run", replay="all")["verdict"] == "pass"
    assert json.loads(Path("run/ledger/steps.jsonl").read_text().splitlines()[-1])["learning_rate"] > 0


@pytest.mark.parametrize("failing", [2, 4], ids=["before-a-checkpoint", "after-one"])
def test_the_same_trainer_is_called_again_after_an_error(failing):
    trainer, errors = sealed.trainer("run"), iter([ZeroDivisionError])

    def fail_once():
        for error in errors:
            raise error

    trainer.add_callback(At(failing, fail_once))
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    trainer.train(stop_after_step=5)
    trainer.train("checkpoint-3")
    assert verify("run", replay="all")["verdict"] == "pass"
    train("unbroken")
    assert (outcome("run") == outcome("unbroken")) == (failing == 4)


def test_a_change_to_the_same_trainer_or_to_how_the_model_generates_is_refused():
    shutil.copytree(tiny.folder(), "model")
    trainer = train("run", model="model", how={"stop_after_step": 2})
    trainer.train_dataset = trainer.train_dataset.select(range(4))
    with pytest.raises(vouchrl.VouchError, match="data is different"):
        trainer.train()
    Path("model/generation_config.json").write_text('{"suppress_tokens": [7], "eos_token_id": 2}')
    with pytest.raises(vouchrl.VouchError, match=r"model\.generation"):
        train("run", model="model")
