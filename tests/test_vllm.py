"""Real vLLM on the CPU. `make test-vllm` builds its environment, and runs these with loopback as the only network."""

import contextlib
import json
import os
import socket
import sys
import time
from pathlib import Path

import namespaces
import pytest
import recipes
import requests
import sealed
import servers
import tiny
import torch
import trl
import twins
from safetensors.torch import save_file
from transformers import TrainerCallback
from trl.generation import vllm_generation
from trl.generation.vllm_client import VLLMClient

import vouchrl
from vouchrl.runs.ledger import read_steps
from vouchrl.runs.plans import origin, read_plan
from vouchrl.train.samplers.protocol import Request
from vouchrl.train.trl.engine_watch import METRIC
from vouchrl.verify import verify

if "TEST_VLLM_OTHER_PYTHON" not in os.environ:
    pytest.skip("`make test-vllm` runs these", allow_module_level=True)

import vllm_on_cpu

VLLM = {"use_vllm": True, "vllm_max_model_length": 256}


def model():
    return tiny.folder(hidden_size=128, head_dim=32)  # the narrowest heads that vLLM's CPU kernel takes


def script(out="run", **settings):
    return sealed.trainer(out, model=model(), **{**VLLM, "max_steps": 3, "save_steps": 1} | settings)


def recipe(env=recipes.DATA, **settings):
    path = recipes.write(env, model())
    lines = (f"{name} = {json.dumps(value)}\n" for name, value in (VLLM | settings).items())
    path.write_text(path.read_text() + "".join(lines))
    return path


def rows_of(run):
    return [row for step in read_steps(Path(run), origin(read_plan(Path(run)))) for row in step.episodes]


def assert_verifies(run, **options):
    """Every claim holds that the run makes, and it does not claim that its samples were drawn fairly."""
    result = verify(run, full=True, **options)
    assert result["verdict"] == "pass", "; ".join(result["problems"] + result["undecided"])
    statuses = sealed.statuses(result)
    assert (statuses["updates"], statuses["model"], statuses["samples"]) == ("holds", "holds", "not_checked")
    assert any("vLLM sampled" in warning for warning in result["warnings"])
    return statuses


@pytest.fixture
def masks(monkeypatch):
    monkeypatch.setattr(vllm_generation, "LLM", vllm_on_cpu.with_masks(vllm_generation.LLM))


@pytest.fixture(scope="module")
def gym():
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setattr(sys, "executable", os.environ["TEST_VLLM_OTHER_PYTHON"])  # OpenEnv and vLLM need different mcp
        address = stack.enter_context(servers.running())
        patch.undo()
        yield f"http://{address}/say"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"adapter": {"init_lora_weights": True}, "beta": 0.1, "num_iterations": 2, "temperature": 0.8},
        {"vllm_importance_sampling_mode": "token_truncate", "off_policy_mask_threshold": 0.01},
    ],
    ids=["all-weights", "lora-kl-two-iterations", "by-token"],
)
def test_a_resumed_script_equals_an_unbroken_one_and_verifies(settings):
    (unbroken := script("unbroken", **settings)).train()
    script(**settings).train(stop_after_step=1)
    script(**settings).train()
    assert sealed.outcome("run") == sealed.outcome("unbroken")
    assert unbroken.checks.logprobs and 0 < unbroken.state.log_history[0][METRIC] < 0.1
    assert_verifies("run")


def test_the_correction_gives_stocks_gradient():
    (ours := script(max_steps=1)).train()
    tokens = {name: [getattr(e, name) for e in ours.episodes] for name in ("prompt_ids", "completion_ids", "logprobs")}
    gradients = []
    for is_corrected in (True, False):
        stock = script(f"stock-{is_corrected}", kind=trl.GRPOTrainer, rollout=lambda *_: tokens, max_steps=1)
        stock.vllm_importance_sampling_correction = is_corrected
        stock.train()
        gradients.append(twins.distance(ours.watch.gradients[0], stock.watch.gradients[0]))
    assert gradients[0] < 1e-4 < 1e-2 < gradients[1]


def test_a_sample_follows_from_its_own_seed_and_keeps_to_its_own_limit():
    sampler = script().new_sampler()
    asked = [Request([5, 6, 7], 11, 6), Request([5, 6, 7], 2**62, 6), Request([9] * 250, 13, 40), Request([8], 14, 2)]
    together = [sample.tokens for sample in sampler.sample(asked)]
    assert together == [sampler.sample([request])[0].tokens for request in asked]
    assert together[0] != together[1] and list(map(len, together)) == [6, 6, 6, 2]
    with pytest.raises(vouchrl.InputError, match="256 tokens leaves no room"):
        sampler.sample([Request([9] * 256, 0, 1)])


@pytest.mark.parametrize(
    "settings",
    [{}, {"repetition_penalty": 1.3, "vllm_importance_sampling_correction": False}],
    ids=["on-the-batch", "on-a-probe"],
)
def test_an_engine_with_stale_weights_is_stopped(settings, monkeypatch):
    script("fresh", learning_rate=3e-3, **settings).train()
    trainer = script(learning_rate=3e-3, **settings)
    monkeypatch.setattr(trainer.vllm_generation, "sync_weights", lambda: None)
    with pytest.raises(vouchrl.CheckFailed, match=r"disagree .* batch 1: .* stale"):
        trainer.train()
    assert len(rows_of("run")) == 8


def test_a_step_without_signal_is_compared_too():
    (trainer := script(rewards=lambda completions, **_: [1.0] * len(completions), max_steps=1)).train()
    assert trainer.checks.logprobs == 32 and METRIC in trainer.state.log_history[0]


def test_answers_of_one_token_stop_no_honest_run():
    for seed in range(6):
        settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "max_completion_length": 1}
        script(f"run-{seed}", seed=seed, max_steps=4, bf16=True, save_strategy="no", **settings).train()
        assert len(rows_of(f"run-{seed}")) == 16


def test_a_change_of_the_engines_temperature_is_recorded_and_restored():
    class Cooling(TrainerCallback):
        def on_step_end(self, *_, **__):
            trainer.vllm_generation.temperature = 0.6

    (trainer := script()).add_callback(Cooling())
    trainer.train(stop_after_step=2)
    script().train()
    lines = map(json.loads, Path("run/ledger/steps.jsonl").read_text().splitlines())
    assert [line.get("sampling") for line in lines] == [None, *[{"vllm.temperature": 0.6}] * 2]
    assert verify("run", replay="all")["verdict"] == "pass"


@pytest.mark.parametrize("top_k", [0, 5])
def test_masks_that_the_settings_do_not_give_fail(top_k, masks):
    script(top_k=top_k, max_steps=1).train()
    sealed.forge(
        Path("run"), lambda step, _: step.episodes[0].update(supports=[[t] for t in step.episodes[0]["completion_ids"]])
    )
    assert "sampling masks that vLLM does not give" in verify("run")["problems"][0]


@pytest.mark.parametrize("version", [3, 4])
def test_log_probabilities_that_are_not_the_models_fail_replay(version):
    script().train()

    def reweigh(step, plan):
        for row in step.episodes:
            row["logprobs"] = [value - 1 for value in row["logprobs"]]

    sealed.forge(Path("run"), reweigh, plan=lambda plan: plan.update(format=version))
    assert "vLLM and the trainer disagree" in " ".join(verify("run", replay="all")["problems"])


@pytest.mark.parametrize("kind", ["recipe", "script"])
def test_sampling_masks_reach_the_loss_and_greedy_scoring_works_beside_them(kind, masks):
    if kind == "recipe":
        result = recipes.run(recipe(top_k=5), out="run")
        assert result["eval"]["after"]["mean"] is not None
    else:
        script(top_k=5, max_steps=2).train()
    logged = recipes.history("run/checkpoint-2")[0]
    assert 0.7 < logged["sampling/importance_sampling_ratio/mean"] < 1.3 and logged[METRIC] < 0.1
    assert all(len(ids) >= 5 for row in rows_of("run") for ids in row["supports"])
    assert json.loads(Path("run/ledger/steps.jsonl").read_text().splitlines()[0])["format"] == 3
    assert assert_verifies("run")["held_out_scores"] == ("holds" if kind == "recipe" else "not_checked")


def test_a_probe_and_a_resume_within_a_batch_work_beside_masks(masks):
    settings = {"top_k": 5, "generation_kwargs": {"logit_bias": {7: 1.0}}, "num_iterations": 2}
    script("unbroken", **settings).train()
    script(**settings).train(stop_after_step=1)
    script(**settings).train()
    assert sealed.outcome("run") == sealed.outcome("unbroken")


@pytest.mark.parametrize("top_k", [0, 5])
def test_three_turns_resume_and_verify(gym, top_k, masks):
    path = recipe(f'url = "{gym}"\nactions = "text"\neval_episodes = 2', top_k=top_k, save_steps=1)
    recipes.run(path, out="unbroken")
    recipes.run(path, out="run", stop_after_step=1)
    recipes.run(path, out="run")
    assert sealed.outcome("run") == sealed.outcome("unbroken")
    assert {len(row["actions"]) for row in rows_of("run")} == {3}
    assert_verifies("run", gym_url=gym)


def test_a_long_episode_ends_at_the_engines_context(gym):
    path = recipe(f'url = "{gym}"\nactions = "text"\neval_episodes = 0\nreset = {{turns = 40}}\nmax_turns = 40')
    assert recipes.run(path, out="run", set={"grpo.max_steps": 1})["status"] == "finished"
    rows = rows_of("run")
    assert {row["end"] for row in rows} == {"context"} and read_plan(Path("run"))["env"]["context"] == 256
    assert all(200 < len(row["prompt_ids"] + row["completion_ids"]) <= 256 for row in rows)


@pytest.mark.parametrize("size", [2, 1], ids=["tensor-parallel", "two-engines"])
def test_two_ranks(gym, size):
    path = recipe(f'url = "{gym}"\nactions = "text"\neval_episodes = 3')
    twins.on_two_ranks(Path(__file__).with_name("vllm_ranks.py"), path, size, model())
    assert sealed.outcome("resumed") == sealed.outcome("unbroken")
    assert all(logged[METRIC] < 0.1 for logged in recipes.history("unbroken/checkpoint-2"))
    assert len({tuple(row["completion_ids"]) for row in rows_of("unbroken")}) == 8
    assert {(row["sample"] < 2, 0 in row["mask"]) for row in rows_of("tools")} == {(True, True), (False, False)}
    assert_verifies("resumed", gym_url=gym)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A real server. TRL sends weights over NCCL alone, so here they go through a file, until `is_stale` is set."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    flags = f"--host 127.0.0.1 --port {port} --max-model-len 128 --logprobs-mode processed_logprobs"
    flags += " --distributed-executor-backend uni --worker-extension-cls vllm_on_cpu.Loading"
    alone = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE", "MASTER_PORT")}
    alone |= {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(Path(__file__).parent)}
    state = {"is_stale": False, "settings": {"vllm_mode": "server", "vllm_server_base_url": url}}

    def send(client, metadata, weights):
        save_file({name: weight.clone() for name, weight in weights}, file := tmp_path / "sent.safetensors")
        if not state["is_stale"]:
            requests.post(f"{url}/collective_rpc", json={"method": "load_file", "args": [str(file)]}).raise_for_status()

    monkeypatch.setattr(VLLMClient, "init_communicator", lambda *_, **__: None)
    monkeypatch.setattr(VLLMClient, "update_named_params", send)
    with namespaces.started(
        [[sys.executable, vllm_on_cpu.__file__, "--model", model(), *flags.split()]], env=alone
    ) as [server]:
        while server.poll() is None:
            with contextlib.suppress(requests.ConnectionError):
                requests.get(f"{url}/health").raise_for_status()
                break
            time.sleep(0.5)
        assert server.poll() is None
        yield state


def test_a_server(served, gym):
    settings = served["settings"]
    (trainer := script("script", **settings)).train()
    assert trainer.checks.logprobs and trainer.engine.context == 128
    assert_verifies("script")
    asked = [Request([5, 6, 7], seed, 6) for seed in (1, 2, 1)]
    first, second, third = (sample.tokens for sample in trainer.new_sampler().sample(asked))
    assert first == third != second

    path = recipe(
        f'url = "{gym}"\nactions = "text"\neval_episodes = 2\nreset = {{turns = 9}}\nmax_turns = 9', **settings
    )
    recipes.run(path, out="run", stop_after_step=1)
    assert recipes.run(path, out="run")["step"] == 2 and {row["end"] for row in rows_of("run")} == {"context"}
    assert_verifies("run", gym_url=gym)

    trainer = script("stale", learning_rate=3e-3, **settings)
    trainer.new_sampler().sample(asked)
    served["is_stale"] = True
    with pytest.raises(vouchrl.CheckFailed, match="stale"):
        trainer.train()


def test_qlora_beside_vllm():
    quantised = {"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, "dtype": torch.bfloat16}
    script(adapter={"init_lora_weights": True}, model_init_kwargs=quantised, bf16=True).train()
    assert_verifies("run")
