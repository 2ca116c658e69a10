"""No finished step is lost to a callback's files, a fault, a server's restart or a move from stock TRL."""

import contextlib
import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import recipes
import sealed
import servers
import tiny
import torch
import trl
import twins
from datasets import Dataset
from recipes import vouchrl
from sealed import events, outcome, train
from test_resume import SETTINGS, settings_of
from transformers import AutoModelForCausalLM, TrainerCallback

from vouchrl import Fault, GRPOTrainer, InputError, VouchError
from vouchrl.evidence.files import file_digest
from vouchrl.runs.writer import RunWriter
from vouchrl.train.session import Session
from vouchrl.verify import verify

pytestmark = pytest.mark.usefixtures("no_pauses")


def checkpoints(run="run"):
    return sorted(int(path.name.partition("-")[2]) for path in Path(run).glob("checkpoint-*"))


class AddsFiles(TrainerCallback):
    """Among them is another model, under each name that a loader would prefer to the sealed one's."""

    def on_step_end(self, args, state, control, **_):
        if control.should_save:
            (folder := Path(args.output_dir, f"checkpoint-{state.global_step}")).mkdir()
            (folder / "early.txt").write_text("before the save")

    def on_save(self, args, state, control, model, **_):
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        for name in ("README.md", "notes.txt"):
            (folder / name).write_text("mine")
        (folder / "latest").symlink_to("notes.txt")
        if hasattr(model, "peft_config"):
            for name in ("config.json", "model.safetensors"):
                shutil.copy(Path(tiny.folder("qwen2"), name), folder)
            shutil.copytree(Path(args.output_dir, "start"), folder / "default")
        else:
            (folder / "adapter_config.json").write_text("{}")
            shutil.copy(Path(tiny.folder("qwen2"), "model.safetensors"), folder / "model-extra.safetensors")


@pytest.mark.parametrize("adapter", [None, {}], ids=["all-weights", "lora"])
def test_files_that_a_callback_adds_lose_nothing_and_are_never_loaded(adapter):
    for how in ({"stop_after_step": 3}, {}):
        trainer = sealed.trainer("run", adapter=adapter)
        trainer.add_callback(AddsFiles())
        trainer.train(**how)
        result = verify("run", replay="all", regrade=True)
        assert result["verdict"] == "pass" and "added to checkpoints" in str(result["not_checked"]), result
    train("unbroken", adapter=adapter)
    assert len(trainer.watch.gradients) == 3 and outcome("run") == outcome("unbroken")
    assert verify("run/checkpoint-6")["verdict"] == "pass" and Path("run/checkpoint-3/early.txt").exists()
    scores = [vouchrl("eval", recipes.write(), "--model", run)[1]["mean"] for run in ("run", "unbroken")]
    assert [vouchrl("export", run, "--out", f"{run}-model", "--merge")[0] for run in ("run", "unbroken")] == [0, 0]
    assert scores[0] == scores[1] and not Path("run-model/notes.txt").exists()
    assert file_digest(Path("run-model/model.safetensors")) == file_digest(Path("unbroken-model/model.safetensors"))
    assert "was added" in recipes.train(recipes.write(model=Path("run").absolute()), out="next")[1]["error"]
    Path("run/checkpoint-6/notes.txt").write_text("someone else's")
    assert verify("run")["verdict"] == verify("run/checkpoint-6")["verdict"] == "fail"


def test_the_best_model_is_loaded_as_it_was_sealed():
    data = Dataset.from_dict({"prompt": [f"task {n}" for n in range(4)]})
    args = twins.config(
        output_dir="run", max_steps=2, per_device_train_batch_size=8, max_completion_length=4, save_strategy="steps",
        save_steps=1, eval_strategy="steps", eval_steps=1, load_best_model_at_end=True,
        metric_for_best_model="eval_loss",
    )  # fmt: skip
    trainer = GRPOTrainer(
        tiny.folder(), sealed.varied, args, data, data, None, None, [AddsFiles()], peft_config=twins.lora()
    )
    trainer.train()
    assert Path(trainer.state.best_model_checkpoint).parent == Path("run").absolute()
    assert verify("run", replay="all")["verdict"] == "pass"


def test_a_callback_that_changes_a_sealed_file_is_told_at_once(caplog):
    class Spoils(TrainerCallback):
        def on_save(self, args, state, control, **_):
            Path(args.output_dir, f"checkpoint-{state.global_step}", "config.json").write_text("{}")

    trainer = sealed.trainer("run", max_steps=1)
    trainer.add_callback(Spoils())
    trainer.train()
    assert "a callback changed" in caplog.text and "config.json" in caplog.text


def fragile(trainer_state, **keywords):
    scores = sealed.restless(**keywords)
    if trainer_state.global_step >= int(os.environ.get("FAIL_FROM", 99)):
        raise ConnectionError("the judge is down")
    return scores


@pytest.mark.parametrize("name", [name for name in SETTINGS if name not in ("bf16", "experts", "lora")])
def test_a_fault_seals_the_last_whole_step(name, monkeypatch):
    settings = settings_of(name) | {"rewards": fragile, "save_steps": 100, "max_steps": 9}
    train("unbroken", **settings)
    for step in (1, 3):
        monkeypatch.setenv("FAIL_FROM", str(step))
        trainer = sealed.trainer("run", **settings)
        with pytest.raises(Fault, match="the judge is down"):
            trainer.train()
        assert checkpoints()[-1] == trainer.state.global_step >= step and verify("run")["verdict"] == "pass"
    monkeypatch.delenv("FAIL_FROM")
    train("run", **settings)
    assert outcome("run") == outcome("unbroken")


def test_weights_that_have_diverged_do_not_replace_a_sound_checkpoint():
    class Diverges(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 4:
                model.lm_head.weight.data.fill_(torch.nan)

    trainer = sealed.trainer("run", save_total_limit=1)
    trainer.add_callback(Diverges())
    with pytest.raises(Fault, match="not finite"):
        trainer.train()
    assert checkpoints() == [3]


@contextlib.contextmanager
def restarting(monkeypatch, then):
    """A recipe whose server is killed after step 2. `then` gets a function that starts it again on its port."""
    with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        address, end_step = first.enter_context(servers.running()), Session.end_step

        def start(**variables):
            second.enter_context(servers.running(SERVER_PORT=address.partition(":")[2], **variables))

        def kill(self, line, *arguments):
            if line["step"] == 2:
                first.close()
                (thread := threading.Thread(target=then, args=[start])).start()
                second.callback(thread.join)
            return end_step(self, line, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(Session, "end_step", kill)
            yield recipes.write(f'url = "http://{address}/say"\neval_episodes = 0')


def unbroken_weights(server):
    return recipes.train("project/recipe.toml", "grpo.max_steps=4", out="whole", flags=["--gym-url", f"{server}/say"])[
        1
    ]


def test_a_server_that_restarts_is_waited_for(server, monkeypatch):
    with restarting(monkeypatch, lambda start: (time.sleep(2), start())) as recipe:
        code, result, errors = recipes.train(recipe, "grpo.max_steps=4")
    assert code == 0 and "waiting up to 60 s" in errors
    assert result["weights_sha256"] == unbroken_weights(server)["weights_sha256"]


@pytest.mark.parametrize(
    ("then", "settings", "cause"),
    [
        (lambda start: None, ["env.reconnect_timeout=1"], "waited 1 s"),
        (lambda start: start(SERVER_INVERTED="1"), [], "came back as another environment"),
        (lambda start: (time.sleep(2), os.kill(os.getpid(), signal.SIGTERM)), [], "the run is stopping"),
    ],
    ids=["gone", "replaced", "pre-empted"],
)
def test_a_server_that_does_not_come_back_loses_no_step(server, monkeypatch, then, settings, cause):
    with restarting(monkeypatch, then) as recipe:
        code, result, errors = recipes.train(recipe, "grpo.max_steps=4", *settings)
    assert code == 3 and cause in result["error"] and "sealed step 2" in errors
    assert checkpoints() == [2] and verify("run")["verdict"] == "pass"
    result = recipes.train(recipe, "grpo.max_steps=4", flags=["--gym-url", f"{server}/say"])[1]
    assert result["weights_sha256"] == unbroken_weights(server)["weights_sha256"]


def stock(out="stock", **settings):
    return train(out, kind=trl.GRPOTrainer, **settings)


@pytest.mark.parametrize("adapter", [None, {}], ids=["all-weights", "lora"])
def test_a_stock_job_moves_over_with_its_optimiser_and_its_place_in_the_data(adapter):
    settings = {"rewards": twins.reward(), "rollout": twins.fixed_rollout(), "adapter": adapter, "adam_epsilon": 1e-5}
    settings |= {"prompts": [f"task {number}" for number in range(12)], "beta": 0.1}
    theirs = stock(**settings)
    before = sorted(Path("stock").rglob("*"))
    ours = train("run", how={"resume_from_checkpoint": "stock/checkpoint-3"}, **settings)
    moves = [trainer.watch.weights[-1] - theirs.watch.weights[3] for trainer in (ours, theirs)]
    assert len(ours.watch.gradients) == 3 and twins.distance(*moves) < 1e-3
    result = verify("run", replay="all")
    assert (result["verdict"], result["replayed_steps"]) == ("pass", 3) and "steps 1 to 3" in str(result["not_checked"])
    assert "Nothing before it is vouched for" in Path("run/report.html").read_text()
    assert vouchrl("export", "run", "--out", "model")[0] == 0 and "up to step 3" in Path("model/README.md").read_text()
    assert sorted(Path("stock").rglob("*")) == before


@pytest.mark.parametrize("resume", [True, "run/checkpoint-2"])
@pytest.mark.parametrize("name", ["past-the-first-epoch", "inside-a-batch", "iterations", "synced-reference"])
def test_a_stock_job_moves_over_in_its_own_folder_and_is_launched_again(name, resume, monkeypatch):
    settings = settings_of(name) | {"max_steps": 8, "save_steps": 2, "rewards": fragile}
    stock("run", **settings | {"max_steps": 2, "learning_rate": 0.01})
    shutil.copytree("run", "stock")
    with pytest.raises(InputError, match="resume_from_checkpoint can go on from it"):
        train("run", **settings)
    with monkeypatch.context() as patch, pytest.raises(Fault):
        patch.setenv("FAIL_FROM", "0")
        train("run", how={"resume_from_checkpoint": resume}, **settings)
    assert Path("run/set-aside/1/checkpoint-2/optimizer.pt").exists() and verify("run")["verdict"] == "pass"
    train("run", how={"resume_from_checkpoint": resume, "stop_after_step": 5}, **settings)
    assert len(train("run", how={"resume_from_checkpoint": resume}, **settings).watch.gradients) == 3
    train("unbroken", how={"resume_from_checkpoint": "stock/checkpoint-2"}, **settings)
    assert outcome("run") == outcome("unbroken") and verify("run", replay="all")["verdict"] == "pass"


def test_a_recipe_goes_on_from_a_stock_checkpoint():
    stock(max_steps=3)
    flags = ["--resume-from-checkpoint", "stock/checkpoint-3", "--no-audit"]
    for stop in (4, 5):
        settings = ["grpo.max_steps=5"]
        code, result, _ = vouchrl("train", recipes.write(lora=""), *flags, "--stop-after-step", stop, settings=settings)
        assert (code, result["step"], result["out"]) == (0, stop, "runs/recipe")
    assert events("runs/recipe", "resume")[0]["step"] == 4
    assert verify("runs/recipe", regrade=True, replay="all")["verdict"] == "pass"


def test_what_is_no_stock_checkpoint_of_this_model_is_refused():
    stock()
    train("ours")
    Path("ours/checkpoint-3/seal.json").unlink()
    shutil.copytree("ours/checkpoint-3", "loose/checkpoint-3")
    Path("ours/checkpoint-3/grpo_state_0.pt").unlink()
    for out, checkpoint, settings, cause in [
        ("run", "ours/checkpoint-3", {}, r"seal\.json is missing"),
        ("run", "loose/checkpoint-3", {}, r"seal\.json is missing"),
        ("run", tiny.folder(), {}, "not a trainer's checkpoint"),
        ("run", "stock/checkpoint-3", {"adapter": {}}, "trains an adapter"),
        ("run", "stock/checkpoint-3", {"model": tiny.folder("qwen2")}, "another model"),
        ("ours", "stock/checkpoint-3", {}, "did not begin from"),
    ]:
        with pytest.raises(VouchError, match=cause):
            train(out, how={"resume_from_checkpoint": checkpoint}, **settings)
    assert not Path("run/plan.json").exists() and checkpoints("ours") == [3, 6]


def test_a_fault_promises_no_resume_without_the_optimiser(caplog):
    def fails(completion_ids, prompts, trainer_state, **_):
        if trainer_state.global_step == 2:
            raise OSError("the judge is down")
        return sealed.varied(completion_ids, prompts)

    with pytest.raises((OSError, VouchError), match="the judge is down"):
        train("run", fails, save_only_model=True)
    assert "sealed step 2, but save_only_model leaves nothing to resume from" in caplog.text


def test_a_finished_run_says_so_and_how_to_go_on(caplog):
    trainer = train("run", max_steps=2)
    assert "finished" not in caplog.text
    trainer.train()
    assert "is finished, at step 2" in caplog.text and "extend=True" in caplog.text


def test_all_of_a_run_is_as_readable_as_its_folder():
    class AddsWeights(TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            model.save_pretrained(Path(args.output_dir, f"checkpoint-{state.global_step}", "copy"))

    previous = os.umask(0o027)
    try:
        trainer = sealed.trainer("run", adapter={})
        trainer.add_callback(AddsWeights())
        trainer.train()
        trainer.save_model()
        assert vouchrl("export", "run", "--out", "model", "--merge")[0] == 0
    finally:
        os.umask(previous)
    files = [path for folder in ("run", "model") for path in Path(folder).rglob("*") if path.is_file()]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o640}
    assert sum(path.suffix == ".safetensors" for path in files) == 7 and AutoModelForCausalLM.from_pretrained("model")


def test_a_kill_between_the_last_seal_and_pruning_leaves_no_surplus(monkeypatch):
    def prune(self, limit, best, prune=RunWriter.prune):
        if self.seal.predicate["step"] == 6:
            raise SystemExit
        prune(self, limit, best)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(RunWriter, "prune", prune)
        train("run", save_steps=1, save_total_limit=2)
    assert checkpoints() == [4, 5, 6]
    train("run", save_steps=1, save_total_limit=2)
    assert checkpoints() == [5, 6] and verify("run")["verdict"] == "pass"
    assert json.loads(Path("run/checkpoint-6/trainer_state.json").read_text())["global_step"] == 6


def test_a_callbacks_folder_at_a_step_without_a_save_is_no_checkpoint():
    class Samples(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            (folder := Path(args.output_dir, f"checkpoint-{state.global_step}")).mkdir()
            (folder / "samples.txt").write_text("text")

    for how in ({"stop_after_step": 3}, {}):
        trainer = sealed.trainer("run", save_total_limit=2)
        trainer.add_callback(Samples())
        trainer.train(**how)
    assert checkpoints() == [1, 2, 3, 4, 5, 6] and verify("run", replay="all")["verdict"] == "pass"
    shutil.copy("run/checkpoint-3/model.safetensors", "run/checkpoint-4")
    sealed.forge(Path("run"))
    assert "checkpoint-4 is not in the chain" in str(verify("run")["problems"])
