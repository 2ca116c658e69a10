"""Seeded honest runs. As a script it takes `train` or `verify`, their folder, a server's address and their seeds."""

import contextlib
import json
import os
import random
import shutil
import sys
from pathlib import Path

import recipes
import tiny

from vouchrl.verify import verify

LOSSES = ["bnpo", "cispo", "dapo", "dr_grpo", "grpo", "luspo", "sapo", "vespo"]
SEEDS = range(50)


def has_two_ranks(seed):
    return seed % 7 == 3


def settings(seed):
    luck = random.Random(seed)
    chosen = [
        [{}, {"bf16": True}, {"model_init_kwargs.dtype": "bfloat16"}][seed % 3],
        luck.choice([{}, {"top_p": 0.8}, {"top_p": 0.95, "top_k": 20}, {"min_p": 0.1, "repetition_penalty": 1.2}]),
        luck.choice([{}, {}, {"beta": 0.1}, {"num_iterations": 2}, {"gradient_accumulation_steps": 2}]),
        {"seed": seed, "loss_type": LOSSES[seed % 8], "temperature": luck.choice([1.0, 0.7]), "max_steps": 6},
        {"learning_rate": luck.choice([1e-6, 1e-4, 1e-3]), "max_completion_length": luck.choice([4, 12])},
    ]
    return {f"grpo.{name}": value for part in chosen for name, value in part.items()}


def train(folder, seed, url):
    luck = random.Random(-seed - 1)
    family, has_turns = luck.choice(["llama", "qwen3", "gemma2", "mixtral"]), seed % 5 == 2
    env = f'url = "{url}/say"\neval_episodes = 3' if has_turns else recipes.DATA
    text = recipes.write(env, Path(folder, family).absolute(), luck.choice(["", "[lora]\nr = 4"]))
    recipes.run(text, out=Path(folder, str(seed)), set=settings(seed), checkpoint_interval=luck.choice([2, 6]))


def save_models(folder):
    for family in ("llama", "qwen3", "gemma2", "mixtral"):
        shutil.copytree(tiny.folder(family), Path(folder, family))


if __name__ == "__main__":
    job, folder, url, *seeds = sys.argv[1:]
    for seed in map(int, seeds):
        if job == "train":
            Path(scratch := f"scratch-{os.environ.get('RANK', 0)}").mkdir(exist_ok=True)
            with contextlib.chdir(scratch):
                train(folder, seed, url)
        else:
            result = verify(Path(folder, str(seed)), full=True)
            found = {name: result.get(name) for name in ("verdict", "problems", "undecided", "unseen")}
            print(json.dumps({"seed": seed, **found}), flush=True)
