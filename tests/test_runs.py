"""Recipes from the command line to a trained model."""

import json
import os
import shutil
import subprocess
import sys
import venv
from contextlib import closing
from pathlib import Path

import psutil
import pyarrow.parquet
import pytest
import recipes
import servers
import tiny
import torch
from peft import AutoPeftModelForCausalLM
from recipes import assert_stopped_by_fault, history, train, vouchrl
from transformers import AutoModelForSequenceClassification

from vouchrl import train as api
from vouchrl.gym.client import Endpoint
from vouchrl.train.api import DEMO_RECIPE
from vouchrl.train.recipe import planning

pytestmark = pytest.mark.usefixtures("no_pauses")
REPOSITORY = Path(__file__).parent.parent


def test_a_run_learns_and_eval_agrees_with_it():
    recipe = recipes.write()
    settings = ["env.reward=rewards.py:letters", "grpo.max_completion_length=2"]
    code, result, errors = train(
        recipe, *settings, "grpo.max_steps=30", "grpo.learning_rate=0.02", "grpo.per_device_train_batch_size=32"
    )
    scores = result["eval"]
    assert code == 0 and result["step"] == 30 and scores["after"]["mean"] > scores["before"]["mean"] + 0.5
    assert "step 30/30  reward" in errors and "groups with signal" in errors and "left" in errors
    assert result["checks"]["episodes"] == 30 * 32 and result["checks"]["logprobs"] > 0
    assert json.loads(Path("run/plan.json").read_text())["grpo"]["learning_rate"] == 0.02
    assert AutoPeftModelForCausalLM.from_pretrained("run/checkpoint-30").peft_config["default"].r == 4
    for flags, stage in [([], "before"), (["--model", "run"], "after"), (["--model", "run/checkpoint-30"], "after")]:
        scored = vouchrl("eval", recipe, *flags, settings=settings)[1]
        assert (scored["mean"], scored["interval"]) == (scores[stage]["mean"], scores[stage]["interval"])


def test_several_rewards_are_weighted_and_recorded_apart():
    rewards = 'env.reward=["rewards.py:varied", "rewards.py:exact", "rewards.py:logs"]'
    _, result, _ = train(recipes.write(), rewards, "grpo.reward_weights=[0, 2, 1]", "grpo.log_completions=true")
    constant, logged = result["eval"]["constant"], history("run/checkpoint-2")[1]
    assert (constant["answer"], constant["mean"], constant["rewards"]["exact"]) == ("yes", 1.2, 0.6)
    assert logged["rewards/varied/mean"] > 0 == logged["reward"] and logged["seen_step"] == 1
    assert pyarrow.parquet.read_table("run/completions/completions_00002.parquet")["note"].to_pylist() == ["hello"] * 8


def test_the_same_rows_in_any_form_give_the_same_weights():
    recipe = recipes.write()
    rows = [json.loads(line) for line in Path("project/train.jsonl").read_text().splitlines()]
    Path("project/set").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "project/set/train.parquet")
    Path("project/n.csv").write_text("Tasks\nN;Answer\n" + "".join(f"{n};x\n" for n in range(10)), encoding="utf-16")
    forms = [{}, {"env.data": "set/train.parquet"}, {"env.data": "set"}, {"grpo.seed": 1}]
    forms.append({"env.data": "n.csv", "env.eval_data": "n.csv", "env.prompt": "task {n}:"})
    digests = [recipes.run(recipe, out=f"run-{n}", set=form)["weights_sha256"] for n, form in enumerate(forms)]
    assert [digest == digests[0] for digest in digests] == [True, True, True, False, True]


def test_a_reward_model_and_a_module_as_rewards():
    recipe = recipes.write(lora="")
    AutoModelForSequenceClassification.from_pretrained(tiny.folder(), num_labels=1).save_pretrained("project/judge")
    tiny.tokenizer().save_pretrained("project/judge")
    rewards = 'env.reward=["judge", "trl.rewards:think_format_reward"]'
    code, result, _ = train(recipe, rewards, "env.system_prompt=Think.", "grpo.beta=0.1")
    assert code == 0 and list(result["eval"]["after"]["rewards"]) == ["judge", "think_format_reward"]
    assert history("run/checkpoint-2")[0]["rewards/judge/std"] > 0


def test_trackers(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    try:
        assert train(recipes.write(), 'grpo.report_to=["tensorboard", "wandb"]')[0] == 0
        assert wandb.run.summary["train/reward"] == history("run/checkpoint-2")[1]["reward"]
    finally:
        wandb.finish()
    assert any(b"train/reward" in file.read_bytes() for file in Path("run").rglob("events.out.*"))


def test_a_pinned_revision_from_an_offline_cache(tmp_path):
    """A process of its own, which also shows that nothing but the JSON reaches standard output."""
    commit = "a" * 40
    shutil.copytree(tiny.folder(), tmp_path / "hub" / "models--someone--tiny" / "snapshots" / commit)
    recipe = recipes.write(model="someone/tiny")
    command = [sys.executable, "-m", "vouchrl", "train", recipe, "--json", "--set", f"revision={commit}"]
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    done = subprocess.run([*command, "--set", "grpo.log_completions=true"], env=offline, capture_output=True, text=True)
    assert json.loads(done.stdout)["step"] == 2 and "graders print things" not in done.stderr
    assert "graders print things" in Path("runs/recipe/graders.log").read_text()
    assert json.loads(Path("runs/recipe/checkpoint-2/adapter_config.json").read_text())["revision"] == commit


@pytest.mark.parametrize(("family", "sampler"), [("llama", "true"), ("gpt2", "true"), ("gpt2", "false")])
def test_multi_turn_training_against_a_server(server, family, sampler, losses):
    recipe = recipes.write(f'url = "{server}/say"\neval_episodes = 5', tiny.folder(family))
    code, result, errors = train(recipe, "grpo.log_completions=true", f"fast_paths.sampler={sampler}")
    episodes = [episode for batch in losses for episode in batch]
    assert code == 0 and len(episodes) == 16 and all(len(e.actions) == 3 and 0 in e.mask for e in episodes)
    seeds = {(e.batch, e.group, e.reset["seed"]) for e in episodes}
    assert len(seeds) == len({seed for _, _, seed in seeds}) == 4 and min(seed for _, _, seed in seeds) >= 5
    assert result["eval"]["constant"]["mean"] is None and result["eval"]["after"]["episodes"] == 5
    assert (result["checks"]["logprobs"] > 0) == (sampler == "true")
    assert (family == "llama") == ("TRL's own path" not in errors)


def test_capacity_and_passing_faults_do_not_change_the_weights(server):
    recipe = recipes.write('url = "http://127.0.0.1:1"\neval_episodes = 0')
    flaky = {"env.reset": {"trouble": "crash", "once_as": "run"}}
    results = [
        recipes.run(recipe, f"{server}/{r}", out=r + "-" * len(s), set=s)
        for r, s in [("say", {}), ("three", {}), ("say", flaky)]
    ]
    assert len({result["weights_sha256"] for result in results}) == 1


def faulty(url, *settings):
    return train(
        recipes.write(f'url = "{url}"\neval_episodes = 0\ntimeout = 1\nretries = 1\nreconnect_timeout = 1'), *settings
    )


def test_server_killed_mid_episode(losses):
    with servers.running() as address:
        outcome = faulty(f"http://{address}/say", "env.reset.trouble=die", "env.timeout=10")
    assert_stopped_by_fault(outcome, losses, "cannot reach")
    assert "dropped the connection during a step" in outcome[2]


def test_server_always_full(server, losses):
    with closing(Endpoint(f"{server}/one").open()):
        assert_stopped_by_fault(faulty(f"{server}/one"), losses, "stayed full")


def test_server_hung(server, losses):
    assert_stopped_by_fault(faulty(f"{server}/say", "env.reset.trouble=hang"), losses, "did not answer a step")


def test_server_returns_nan(server, losses):
    assert_stopped_by_fault(faulty(f"{server}/say", 'env.reset.trouble="nan"'), losses, "NaN")


def test_server_refuses_the_token(server, losses, monkeypatch):
    monkeypatch.setenv("GYM_TOKEN", "wrong-token")
    outcome = faulty(f"{server}/deep/down/guarded", "env.token_env=GYM_TOKEN")
    assert_stopped_by_fault(outcome, losses, "refused the token")
    assert "wrong-token" not in outcome[2] and "trying again" not in outcome[2]
    monkeypatch.setenv("GYM_TOKEN", servers.TOKEN)
    assert (
        faulty(f"{server}/deep/down/guarded?key={servers.TOKEN}", "env.token_env=GYM_TOKEN", "env.timeout=10")[0] == 0
    )
    assert servers.TOKEN not in Path("run/plan.json").read_text()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("crashes", "KeyError: 'oops'"),
        ("exits", "status 7"),
        ("nan", "returned nan"),
        ("hangs", "no answer within 1 s"),
    ],
)
def test_a_faulty_grader(name, message, losses):
    recipe = recipes.write(f'data = "train.jsonl"\nreward = "rewards.py:{name}"\ntimeout = 1')
    assert_stopped_by_fault(train(recipe), losses, message)
    assert name != "hangs" or not psutil.pid_exists(int(Path("project/pid").read_text()))


def test_a_grader_that_dies_once_changes_nothing():
    recipe = recipes.write()
    assert (
        recipes.run(recipe, out="run", set=["env.reward=rewards.py:dies_once"])["weights_sha256"]
        == recipes.run(recipe)["weights_sha256"]
    )


def test_the_demo_starts_its_server_under_another_interpreter_and_stops_it(tmp_path):
    venv.create(tmp_path / "bare")
    settings = [f"model={tiny.folder()}", "grpo.max_steps=1", "env.eval_episodes=9"]
    code, result, _ = vouchrl("demo", settings=[*settings, f"env.python={tmp_path}/bare/bin/python"])
    assert code == 2 and "openenv is not installed" in result["error"]

    # This one has the SDK, but not vouchrl: the path file of an editable install is not read from a plain path entry.
    [packages] = (tmp_path / "bare").glob("lib/*/site-packages")
    (packages / "sdk.pth").write_text(str(Path(torch.__file__).parent.parent))
    children = set(psutil.Process().children())
    code, result, _ = vouchrl("demo", settings=[*settings, f"env.python={tmp_path}/bare/bin/python"])
    assert code == 0 and result["eval"]["constant"]["mean"] == pytest.approx(1 / 3)
    assert set(psutil.Process().children()) <= children and Path("runs/demo/checkpoint-1").is_dir()


def test_serve():
    command = [sys.executable, "-m", "vouchrl", "serve", "tasks", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            with closing(Endpoint(url).open()) as session:
                assert session.reset(seed=3).observation["title"]
                assert [session.step({"label": "bug"}).reward for _ in range(2)] == [1, 0]
            assert api.plan(DEMO_RECIPE, url, set={"model": tiny.folder()})["env"]["url"] == url
        finally:
            process.kill()
    assert url.startswith("http://127.0.0.1:")


def test_dry_run_loads_no_weights_and_writes_nothing():
    model = shutil.copytree(tiny.folder(), "project/model")
    Path(model, "model.safetensors").write_text("damaged")
    recipe = recipes.write(model="model")
    code, plan, _ = train(recipe, "grpo.beta=0.1", "grpo.hub_token=hf_secret", flags=["--dry-run"])
    assert code == 0 and plan["lora"]["r"] == 4 and plan["env"]["training_tasks"] == 10 and not Path("run").exists()
    assert plan["fast_paths"]["sampler"]["on"] and "KL" in plan["fast_paths"]["skipping"]["reason"]
    assert "hf_secret" not in json.dumps(plan)
    code, result, _ = train(recipe)
    assert code == 2 and "does not load" in result["error"] and not Path("run").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("modle=x", "unknown key 'modle'; did you mean 'model'?"),
        ("env.rewrd=x", "did you mean 'reward'?"),
        ("grpo.max_step=3", "did you mean 'max_steps'?"),
        ("lora.lora_alfa=3", "did you mean 'lora_alpha'?"),
        ("grpo.max_steps=many", "grpo.max_steps = 'many'"),
        ("grpo.learning_rate='1e-4'", "grpo.learning_rate = '1e-4'"),
        ("grpo.temperature=0", "must be above 0"),
        ("grpo.loss_type=dappo", "did you mean 'dapo'?"),
        ("grpo.optim=nope", "nope"),
        ("grpo.num_generations=3", "divisible"),
        ("grpo.per_device_train_batch_size=64", "has 10 rows, but each batch takes 16"),
        ("grpo.reward_weights=[1, 2]", "2 weights for 1"),
        ("lora.r=four", "lora.r = 'four'"),
        ('lora.target_modules=["nope"]', "nope"),
        ("env.max_turns=2", "does not go with data alone"),
        ("env.max_turns=3", "max_turns does not go with data"),
        ("env.data=none.jsonl", "none.jsonl: no such file"),
        ("env.prompt={titel}", "no column 'titel'"),
        ("env.max_context=5", "row 1: the prompt has 7 tokens"),
        ("env.reward=rewards.py:varid", "did you mean 'varied'?"),
        ("env.reward=rewards.py", "name the function too"),
        ("env.reward=gone.py:score", "no such file"),
        ("env.reward=rewards.py:needs", "needs 'solutoin'"),
        ("model=./nowhere", "is not a folder"),
        ("model=.", "has no config.json"),
        ("max_steps", "KEY=VALUE"),
    ],
)
def test_bad_input_gets_one_line_before_anything_is_spent(setting, message, monkeypatch):
    monkeypatch.delattr(planning.Setup, "trainer")
    code, result, errors = train(recipes.write(), setting)
    assert code == 2 and message in result["error"] and errors == f"error: {result['error']}\n"
    assert not Path("run").exists()


def test_other_work_is_never_overwritten():
    Path("run").mkdir()
    Path("run/notes.txt").write_text("mine")
    code, result, _ = train(recipes.write())
    assert (
        code == 2 and "other work" in result["error"] and [path.name for path in Path("run").iterdir()] == ["notes.txt"]
    )


def test_the_command_line_starts_without_torch():
    code = "import sys, vouchrl.cli, vouchrl.train; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.skipif(not (REPOSITORY.parent / "shared/data/issue-labels").is_dir(), reason="its data is not shipped")
def test_the_issue_labels_example_runs():
    settings = {"model": tiny.folder(), "grpo.max_steps": 1}
    result = api.run(REPOSITORY / "examples/issue_labels/recipe.toml", set=settings)
    assert result["eval"]["constant"]["mean"] == 0.5 and result["eval"]["after"]["episodes"] == 102
