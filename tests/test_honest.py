"""Honest runs never fail, whatever scripts commonly do, and on a verifier that rounds otherwise than they did."""

import json
import os
import subprocess
import sys
from pathlib import Path

import honest
import pytest
import sealed
import tiny
import torch
import twins
from datasets import Dataset
from peft import LoraConfig
from recipes import vouchrl as command
from transformers import AutoModelForCausalLM, TrainerCallback

from vouchrl import GRPOTrainer
from vouchrl.verify import verify


def test_fifty_honest_runs_with_other_threads_and_other_kernels(server):
    honest.save_models(folder := Path("runs").absolute())
    for seed in (seed for seed in honest.SEEDS if not honest.has_two_ranks(seed)):
        honest.train(folder, seed, server)
    twins.on_two_ranks(honest.__file__, "train", folder, server, *filter(honest.has_two_ranks, honest.SEEDS))
    words = [sys.executable, honest.__file__, "verify", folder, server, *map(str, honest.SEEDS)]
    elsewhere = os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive", "ATEN_CPU_CAPABILITY": "default"}
    printed = subprocess.run(words, env=elsewhere, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(printed)
    results = [json.loads(line) for line in printed.splitlines() if line.startswith('{"seed"')]
    assert len(results) == 50 and [result for result in results if result["verdict"] == "fail"] == []
    assert all(result["verdict"] == "pass" for result in results if result["unseen"]["precision"] == "float32")
    assert sum(result["unseen"]["weights"] > 0 for result in results) > 40  # so the verifier did round otherwise


def script(model=None, tokenizer=None, rewards=sealed.varied, data=None, adapter=None, callbacks=None, **settings):
    data = data or Dataset.from_dict({"prompt": [f"task {n}" for n in range(7)], "tags": [[0.2, 0.1]] * 7})
    sizes = {"max_steps": 4, "per_device_train_batch_size": 8, "max_completion_length": 6, "save_steps": 2}
    args = twins.config(output_dir="run", save_strategy="steps", **sizes | settings)
    peft = None if adapter is None else LoraConfig(r=2, task_type="CAUSAL_LM", **adapter)
    parts = {"processing_class": tokenizer or tiny.tokenizer(), "peft_config": peft, "callbacks": callbacks}
    trainer = GRPOTrainer(model or tiny.folder(), rewards, args, data, **parts)
    trainer.train()
    return trainer


def padded_with_the_stop_token():
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    script(tokenizer=tokenizer, data=Dataset.from_dict({"prompt": [[{"role": "user", "content": c}] for c in "abcd"]}))


def resized(adapter=None):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny.folder()), tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    script(model, tokenizer, adapter=adapter)


def sorts_its_column(tags, completion_ids, **_):
    for own in tags:
        own.sort()
    return [sum(ids) % 7 for ids in completion_ids]


class Snapshot(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 1:
            model.save_pretrained("run/snapshot")


def saved_in_half_precision():
    trainer = script()
    trainer.model.to(torch.bfloat16)
    trainer.save_model()


SCRIPTS = {
    "padded-with-the-stop-token": ("pass", padded_with_the_stop_token),
    "epochs-with-a-short-step": (
        "pass",
        lambda: script(max_steps=-1, num_train_epochs=2, steps_per_generation=1, gradient_accumulation_steps=2),
    ),
    "grader-changes-its-column": ("pass", lambda: script(rewards=sorts_its_column)),
    "unused-columns-removed": ("pass", lambda: script(remove_unused_columns=True)),
    "snapshot": ("pass", lambda: script(callbacks=[Snapshot()])),
    "saved-in-half-precision": ("pass", saved_in_half_precision),
    "dora": ("pass", lambda: script(adapter={"use_dora": True}).save_model("run/final")),
    "tied-head-trained": (
        "pass",
        lambda: script(tiny.folder(tie_word_embeddings=True), adapter={"modules_to_save": ["lm_head"]}),
    ),
    "resized": ("inconclusive", resized),
    "resized-with-lora": ("inconclusive", lambda: resized({})),
    "widened-with-lora": (
        "inconclusive",
        lambda: script(AutoModelForCausalLM.from_pretrained(tiny.folder(), dtype="bfloat16").float(), adapter={}),
    ),
    "formatted-data": (
        "inconclusive",
        lambda: script(data=Dataset.from_dict({"prompt": list("abcd"), "x": [0.1] * 4}).with_format("numpy")),
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_what_scripts_commonly_do(name):
    verdict, make = SCRIPTS[name]
    make()
    assert (result := verify("run", full=True))["verdict"] == verdict, result["claims"]
    assert verify("run")["verdict"] == "pass" and command("export", "run", "--out", "model")[0] == 0


def test_a_recipe_whose_grader_reads_the_trainers_state_is_extended():
    file = honest.recipes.write()
    Path("project/rewards.py").write_text(
        "def varied(completion_ids, trainer_state, **_):\n"
        "    shift = trainer_state.max_steps + len(trainer_state.log_history)\n"
        "    return [sum(ids) % 7 + shift for ids in completion_ids]\n"
    )
    honest.recipes.run(file, out="run")
    honest.recipes.run(file, out="run", set={"grpo.max_steps": 3}, extend=True)
    assert sealed.statuses(result := verify("run", full=True))["held_out_scores"] == "holds", result["claims"]
