"""Stock TRL and our trainer, run on the same fixed episodes."""

import itertools
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import tiny
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback

import vouchrl
from vouchrl.train.trl.internals import CHECKPOINTING

GROUP = 4
ON_GPU = torch.cuda.is_available()

_FOLDERS = itertools.count()  # named alike on every rank


def config(**changes):
    settings = {
        "output_dir": f"out-{next(_FOLDERS)}", "use_cpu": not ON_GPU, "bf16": False, "report_to": "none",
        "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1, "max_steps": 1, "learning_rate": 1e-3,
        "num_generations": GROUP, "per_device_train_batch_size": 3 * GROUP, "max_completion_length": 24,
        "max_grad_norm": 0.0, "activation_checkpointing": False, "disable_dropout": True,
    }  # fmt: skip
    return trl.GRPOConfig(
        **{k.replace("activation_checkpointing", CHECKPOINTING): v for k, v in (settings | changes).items()}
    )


def lora(**changes):
    # Random second factors, since with zeros the first factors would have no gradient to compare.
    return LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", **{"init_lora_weights": False} | changes)


def fixed_rollout(masked=False, longest=16):
    """Prompts of several lengths with a common start, and completions that repeat, nest and branch."""

    def rollout(prompts, trainer):
        output = {"prompt_ids": [], "completion_ids": [], "logprobs": None, "env_mask": [], "place": []}
        for row, prompt in enumerate(prompts, trainer.accelerator.process_index * len(prompts)):
            group, own = random.Random(prompt), random.Random(f"{prompt} {row % GROUP}")
            output["prompt_ids"].append([5, 6, 7] + [group.randrange(3, 259) for _ in range(group.randrange(2, 12))])
            stem = [group.randrange(3, 259) for _ in range(3)]
            tail = [own.randrange(3, 259) for _ in range(own.randrange(1, longest))]
            completion = [stem, stem + tail, [*tail, tiny.END], stem][row % GROUP]
            output["completion_ids"].append(completion)
            output["env_mask"].append([int(not masked or place % 5 not in (2, 3)) for place in range(len(completion))])
            output["place"].append(row)
        return output

    return rollout


def reward(dull=lambda step, group: group == 1):
    """Rewards that vary, except in the groups that are `dull`."""

    def score(place, trainer_state, **_):
        step = trainer_state.global_step
        return [1.0 if dull(step, row // GROUP) else random.Random(row + 100 * step).random() for row in place]

    return score


class Watch(TrainerCallback):
    def __init__(self):
        self.gradients, self.weights = [], []

    def on_train_begin(self, args, state, control, model, **_):
        self.on_optimizer_step(args, state, control, model)

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        trained = [p for p in model.parameters() if p.requires_grad]
        self.gradients.append(
            torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trained])
        )

    def on_optimizer_step(self, args, state, control, model, **_):
        self.weights.append(torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad]))


def build(kind, model, rewards, prompts=None, peft=None, rollout=None, **settings):
    data = Dataset.from_dict({"prompt": prompts or [f"task {number}" for number in range(24)]})
    trainer = kind(
        model, rewards, config(**settings), data, processing_class=tiny.tokenizer(), peft_config=peft,
        rollout_func=rollout,
    )  # fmt: skip
    trainer.remove_callback(PrinterCallback)
    trainer.watch = Watch()
    trainer.add_callback(trainer.watch)
    return trainer


def train_both(model, rewards=None, peft=None, rollout=None, **settings):
    trainers = []
    for kind in (trl.GRPOTrainer, vouchrl.GRPOTrainer):
        trainer = build(kind, model, rewards or reward(), None, peft and peft(), rollout or fixed_rollout(), **settings)
        trainer.train()
        trainers.append(trainer)
    return trainers


def on_two_ranks(*words, check=True, **options):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": "lo"}
    environment["CUDA_VISIBLE_DEVICES"] = ""  # two ranks cannot share one GPU
    return subprocess.run([*launch, *loopback, *map(str, words)], check=check, timeout=300, env=environment, **options)


def gradients():
    """Ours for one step of six groups, however many ranks share them. In the second, the last three have no signal."""
    for dull in (lambda step, group: group == 1), (lambda step, group: group >= 3):
        size = 6 * GROUP // int(os.environ.get("WORLD_SIZE", "1"))
        torch.manual_seed(0)
        ours = build(
            vouchrl.GRPOTrainer,
            tiny.folder(),
            reward(dull),
            None,
            lora(),
            fixed_rollout(),
            per_device_train_batch_size=size,
        )
        ours.train()
        yield ours.watch.gradients[0]


def distance(ours, stock):
    """Relative L2."""
    assert stock.norm() > 0
    return ((ours - stock).norm() / stock.norm()).item()


def three_steps(dull, **settings):
    """How far our three AdamW steps are from stock's, the middle one having no signal."""
    stock, ours = train_both(
        tiny.folder(),
        reward(lambda step, group: step == 1 or dull(group)),
        peft=lora,
        max_steps=3,
        weight_decay=0.1,
        adam_epsilon=1e-5,  # keeps Adam from blowing a gradient that is only rounding up to a full step
        **settings,
    )
    moves = [[b - a for a, b in zip(t.watch.weights, t.watch.weights[1:], strict=False)] for t in (ours, stock)]
    return {
        "moves": [distance(*pair) for pair in zip(*moves, strict=True)],
        "first_gradient": distance(ours.watch.gradients[0], stock.watch.gradients[0]),
        "middle_gradient": ours.watch.gradients[1].abs().max().item(),
    }


if __name__ == "__main__":  # under torchrun
    results = [
        three_steps(lambda group: group >= 3),  # the second rank has nothing to learn from in any step
        three_steps(lambda group: group == 1, per_device_train_batch_size=3, gradient_accumulation_steps=2),
    ]
    torch.save(list(gradients()), f"gradients-{os.environ['RANK']}.pt")
    Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(results))
