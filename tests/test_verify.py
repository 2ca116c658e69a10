"""Honest runs pass, damage fails, and forgeries that were signed again are caught."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pandas
import pytest
import recipes
import sealed
import tiny
import torch
import twins
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from peft import AutoPeftModelForCausalLM
from recipes import vouchrl
from sealed import forge, rescore, train
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import SSlibKey
from test_resume import SETTINGS, settings_of
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from vouchrl import GRPOTrainer, InputError
from vouchrl.evidence import keys
from vouchrl.evidence.record import read_record, write_record
from vouchrl.verify import verify


@pytest.fixture
def run():
    """Twenty steps of a recipe, with a checkpoint at every tenth."""
    recipes.run(
        recipes.write(),
        out="run",
        set={"grpo.max_steps": 20, "grpo.learning_rate": 1e-3, "grpo.bf16": False},
        checkpoint_interval=10,
    )
    return Path("run")


def test_a_moved_run_verifies_without_torch_and_says_what_it_did_not_check(run):
    shutil.rmtree("project")
    run.rename("moved")
    code = "import sys; from vouchrl.cli import app; sys.modules['torch'] = None; app()"
    done = subprocess.run([sys.executable, "-c", code, "verify", "moved", "--json"], capture_output=True, check=True)
    result = json.loads(done.stdout)
    assert (result["verdict"], result["problems"], result["replayed_steps"]) == ("pass", [], 0)
    assert all(word in str(result["not_checked"]) for word in ("signer is unknown", "--regrade", "--replay"))
    code, result, _ = vouchrl("verify", "moved", "--regrade", "--replay", "all")
    assert (code, result["replayed_steps"], result["first_bad_step"]) == (0, 20, None)
    assert vouchrl("verify", "moved", "--replay", "3")[1]["replayed_steps"] == 3
    assert vouchrl("verify", "moved/checkpoint-10")[1]["verdict"] == "pass"


def test_any_changed_missing_or_added_file_fails(run):
    files, luck = (
        [p for p in run.rglob("*") if p.is_file() and p.name not in (".lock", "report.html", "graders.log")],
        random.Random(0),
    )
    assert len(files) > 30
    for file in files:
        data = file.read_bytes()
        for place in {0, len(data) - 1, *luck.choices(range(len(data)), k=200 if file.name == "record.json" else 1)}:
            file.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
            assert verify(run)["verdict"] == "fail", (file, place)
        file.unlink()
        assert verify(run)["verdict"] == "fail", file
        file.write_bytes(data)
    for name in ("extra", ".hidden", "ledger/extra", "checkpoint-10/report.html", "inputs/.lock"):
        (run / name).touch()
        assert vouchrl("verify", run)[:2] == (1, verify(run)) and verify(run)["problems"] == [f"{name} was added"]
        (run / name).unlink()
    (run / "report.html").write_text("derived, and so not sealed")
    assert verify(run)["verdict"] == "pass"


def test_links_and_paths_out_of_the_folder_fail(run):
    (run / "log.jsonl").rename("outside")
    (run / "log.jsonl").symlink_to(Path("outside").absolute())
    assert verify(run)["problems"] == ["log.jsonl was changed"]
    write_record(run, "run", read_record(run / "record.json").predicate, known={"../outside": "0" * 64})
    assert "../outside is missing" in verify(run)["problems"]


def test_the_signer(run, tmp_path, monkeypatch):
    Path("mine.pub").write_text(vouchrl("key")[1]["public_key"])
    assert keys.key_path().stat().st_mode & 0o777 == 0o600
    assert "unknown" not in str(result := verify(run, key="mine.pub")) and result["verdict"] == "pass"
    monkeypatch.setenv("VOUCHRL_KEY", str(tmp_path / "forger.key"))
    forge(run)
    assert verify(run)["verdict"] == "pass" and verify(run, key="mine.pub")["verdict"] == "fail"
    with pytest.raises(InputError, match="not a public key"):
        verify(run, key=keys.key_path())
    keys.key_path().chmod(0o644)
    with pytest.raises(InputError, match="chmod 600"):
        keys.signing_key()


def test_securesystemslib_verifies_the_envelope(run):
    key = SSlibKey.from_crypto(load_pem_public_key(vouchrl("key")[1]["public_key"].encode()))
    envelope = Envelope.from_dict(json.loads((run / "record.json").read_text()))
    assert list(envelope.verify([key], 1)) == [key.keyid]
    statement = json.loads(envelope.payload)
    assert (statement["_type"], envelope.payload_type) == (
        "https://in-toto.io/Statement/v1",
        "application/vnd.in-toto+json",
    )
    assert "checkpoint-20/optimizer.pt" in {subject["name"] for subject in statement["subject"]}
    envelope.payload += b" "
    with pytest.raises(VerificationError):
        envelope.verify([key], 1)


def test_gpg_verifies_the_gpg_signature(gpg_keys):
    code, result, _ = recipes.train(recipes.write(), flags=["--sign", "nobody@example.org"])
    assert code == 2 and "gpg cannot sign" in result["error"] and not Path("run").exists()
    assert recipes.train(recipes.write(), flags=["--sign", "signer@example.org"])[0] == 0
    subprocess.run(["gpg", "--verify", "run/record.json.asc", "run/record.json"], check=True)
    assert [verify("run", key=key)["verdict"] for key in (None, "signer.asc", "other.asc")] == ["pass", "pass", "fail"]
    Path("run/record.json.asc").unlink()
    assert verify("run")["verdict"] == "fail"


def test_the_ledger_reads_in_pandas_and_duckdb(run):
    table = pandas.read_json(run / "ledger/episodes.jsonl", lines=True)
    means = duckdb.sql("select avg(reward) from 'run/ledger/episodes.jsonl' group by step order by step").fetchall()
    logged = [entry["reward"] for entry in recipes.history(run / "checkpoint-20")]
    assert [mean for (mean,) in means] == pytest.approx(logged) == table.groupby("step").reward.mean().tolist()


def gaps(completion_ids, **_):
    return [None if sum(ids) % 3 == 0 else 1000 + ids[0] % 2 / 10 for ids in completion_ids]


def flat(completions, **_):
    return [0.1 if text < "a" else None for text in completions]


@pytest.mark.parametrize("graders", [[sealed.varied, gaps], [gaps, flat]], ids=["mixed", "sparse"])
@pytest.mark.parametrize(
    "settings",
    [{"scale_rewards": scale} for scale in ("group", "batch", "none")]
    + [{"multi_objective_aggregation": "normalize_then_sum"}],
)
def test_advantages_agree_with_trls(graders, settings):
    train("run", graders, reward_weights=[0.3, -2], max_steps=12, save_strategy="no", **settings)
    assert verify("run", regrade=True)["verdict"] == "pass"


@pytest.mark.parametrize("name", SETTINGS)
def test_honest_runs_replay(name):
    train("run", save_steps=5, **settings_of(name))
    result = verify("run", replay="all")
    assert result["verdict"] == ("inconclusive" if name == "dropout" else "pass"), result


@pytest.mark.parametrize(
    "settings",
    [
        {"bf16": True},
        {"bf16": True, "adapter": {}, "num_iterations": 2, "beta": 0.1},
        {"model_init_kwargs": {"dtype": "bfloat16"}},
        {"model_init_kwargs": {"dtype": "bfloat16"}, "adapter": {}},
        {"learning_rate": 1e-6},
        {"learning_rate": 1e-2, "model": "qwen2"},
        {"mask_truncated_completions": True, "max_completion_length": 100, "weight_decay": 0.1},
    ],
    ids=str,
)
@pytest.mark.parametrize("elsewhere", [False, True], ids=["here", "with-other-rounding"])
def test_honest_runs_never_fail(settings, elsewhere, monkeypatch):
    train("run", max_steps=20, save_steps=20, **settings | {"model": tiny.folder(settings.get("model", "llama"))})
    if elsewhere:  # as on another machine: the same sums, in another order
        monkeypatch.setattr("vouchrl.train.fast.tree_attention._CPU_BLOCKS", (3, 0, 2048))
        monkeypatch.setattr("vouchrl.train.loss.packed.training_forwards", lambda model: {})
    result = verify("run", replay="all", regrade=True)
    is_bf16 = "bf16" in settings or "model_init_kwargs" in settings
    assert result["verdict"] in (("pass", "inconclusive") if elsewhere and is_bf16 else ("pass",)), result


def test_a_run_of_two_ranks_resumes_and_replays():
    Path("script.py").write_text(
        "import sealed, tiny\n"
        "settings = dict(model=tiny.folder(), adapter={}, steps_per_generation=2, per_device_train_batch_size=3)\n"
        "sealed.train('unbroken', **settings)\n"
        "sealed.train('run', how={'stop_after_step': 1}, **settings)\n"
        "sealed.train('run', **settings)\n"
    )
    twins.on_two_ranks("script.py")
    assert sealed.outcome("run") == sealed.outcome("unbroken")
    assert verify("run", replay="all", regrade=True, model=tiny.folder())["verdict"] == "pass"


def at(number, edit):
    return lambda step, plan: edit(step, plan) if step.number == number else None


def raise_reward(step, plan):
    step.episodes[1]["scores"][plan["env"]["rewards"][0]] += 0.5
    rescore(step.episodes, plan)


def swap_completions(step, plan):
    first, second = step.episodes[0], step.episodes[-1]
    for part in ("completion_ids", "mask", "logprobs", "messages"):
        first[part], second[part] = second[part], first[part]


@pytest.mark.parametrize("edit", [raise_reward, swap_completions])
def test_a_forged_episode_is_caught_at_its_step(run, edit):
    forge(run, at(7, edit))
    assert verify(run)["verdict"] == "pass"
    for flags in (["--regrade"], ["--replay", "all"]):
        code, result, _ = vouchrl("verify", run, *flags)
        assert (code, result["first_bad_step"]) == (1, 7), result


@pytest.mark.parametrize(
    "edit",
    [
        lambda step, _: step.episodes[0].update(advantage=step.episodes[0]["advantage"] + 0.01),
        lambda step, _: step.episodes[0].update(reward=9.0),
        lambda step, _: step.episodes.pop(),
        lambda step, _: step.line.update(max_steps=4),
        lambda step, _: step.line["micro_batches"][0].__setitem__(0, step.line["micro_batches"][0][1]),
    ],
)
def test_a_ledger_that_contradicts_itself_fails_without_a_model(run, edit):
    forge(run, at(4, edit))
    assert verify(run)["first_bad_step"] == 4


@pytest.mark.parametrize("shipped", [False, True])
def test_a_servers_rewards_are_regraded(server, shipped):
    recipe = recipes.write(('name = "tasks"' if shipped else f'url = "{server}/say"') + "\neval_episodes = 0")
    recipes.run(recipe, out="run")
    assert verify("run", regrade=True, replay="all")["verdict"] == "pass"
    if not shipped:
        for url in (f"{server}/inverted", "http://127.0.0.1:1"):
            assert verify("run", regrade=True, gym_url=url)["verdict"] == "inconclusive"
    forge(Path("run"), at(2, raise_reward))
    assert verify("run", regrade=True)["first_bad_step"] == 2


def test_a_scripts_rewards_are_regraded_from_their_own_definitions():
    train("run")
    forge(Path("run"), at(2, raise_reward))
    assert verify("run", regrade=True)["first_bad_step"] == 2
    train("restless", sealed.restless)
    assert "same answer twice" in verify("restless", regrade=True)["undecided"][0]


class SkipsOne(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if state.global_step + 1 == self.step:
            model.zero_grad()


@pytest.mark.parametrize("skipped", [1, 9, 20])
@pytest.mark.parametrize("settings", [{}, {"adapter": {}}, {"learning_rate": 1e-6}], ids=str)
def test_one_skipped_update_among_twenty(skipped, settings):
    trainer = sealed.trainer("run", max_steps=20, save_steps=20, lr_scheduler_type="constant", **settings)
    trainer.add_callback(SkipsOne(skipped))
    trainer.train()
    assert verify("run")["verdict"] == "pass"
    result = verify("run", replay="all")
    assert result["verdict"] == "fail" and result["bad_span"][0] <= skipped <= result["bad_span"][1], result


def test_weights_from_another_run(run):
    settings = {
        "grpo.max_steps": 20,
        "grpo.learning_rate": 1e-3,
        "grpo.bf16": False,
        "env.reward": "rewards.py:letters",
    }
    other = recipes.run("project/recipe.toml", out="other", set=settings)
    shutil.copy("other/checkpoint-20/adapter_model.safetensors", run / "checkpoint-20")
    forge(run, weights={20: other["weights_sha256"]})
    assert verify(run, regrade=True)["verdict"] == "pass"
    result = verify(run, replay="all")
    assert (result["verdict"], result["bad_span"]) == ("fail", [11, 20])


def test_replay_needs_the_same_base_model():
    shutil.copytree(tiny.folder(), "base")
    train("run", model="base", adapter={})
    shutil.rmtree("base")
    Path("base").mkdir()
    for model, verdict in [(None, "inconclusive"), (tiny.folder("qwen2"), "inconclusive"), (tiny.folder(), "pass")]:
        assert verify("run", replay=2, model=model)["verdict"] == verdict


def test_no_code_of_the_run_is_executed_unless_asked(run, tmp_path):
    grader = run / "inputs/reward-0/rewards.py"
    grader.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{grader.read_text()}")
    assert verify(run, regrade=True, replay="all")["verdict"] == "fail" and not (tmp_path / "ran").exists()


def test_a_subclass_with_its_own_loss_is_inconclusive():
    class Doubled(GRPOTrainer):
        def _compute_loss(self, model, inputs):
            return 2 * super()._compute_loss(model, inputs)

    train("run", kind=Doubled)
    assert verify("run", replay="all")["verdict"] == "inconclusive"


@pytest.mark.parametrize("merge", [False, True])
def test_export(run, merge):
    flags = ["--merge"] * merge
    code, result, _ = vouchrl("export", run, "--out", "ship", *flags)
    assert (code, result["path"], verify("ship")["verdict"]) == (0, "ship", "pass")
    assert read_record(Path("ship/record.json")).predicate["run"]["record_sha256"] == verify(run)["record_sha256"]
    tokens = AutoTokenizer.from_pretrained("ship")("task 3:", return_tensors="pt")["input_ids"]
    shipped = (AutoModelForCausalLM if merge else AutoPeftModelForCausalLM).from_pretrained("ship")
    trained = AutoPeftModelForCausalLM.from_pretrained(run / "checkpoint-20")
    torch.testing.assert_close(shipped(tokens).logits, trained(tokens).logits, atol=1e-4, rtol=0)
    assert Path("ship/adapter_config.json").exists() != merge and "20 steps" in Path("ship/README.md").read_text()
    assert not any(b"task 3:" in file.read_bytes() or file.suffix in (".pt", ".bin") for file in Path("ship").iterdir())
    assert vouchrl("export", run, "--out", "ship", *flags)[0] == 2
    (run / "checkpoint-20/adapter_config.json").write_text("{}")
    assert vouchrl("export", run, "--out", "again", *flags)[0] == 1 and not Path("again").exists()


@pytest.mark.parametrize("arguments", [["nowhere"], ["."], ["project/recipe.toml"], [".", "--replay", "some"]])
def test_bad_arguments(arguments):
    recipes.write()
    code, result, errors = vouchrl("verify", *arguments)
    assert code == 2 and errors == f"error: {result['error']}\n"
