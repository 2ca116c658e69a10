"""One trainer doing one kind of work, in a process of its own. `step.py` and `memory.py` start it."""

import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import peers

from vouchrl.core.episode import Environment
from vouchrl.train.samplers.protocol import Sample, Sampler

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES, RANK = 8, 16
WORDS = ["red", "stone", "river", "open", "seven", "cloud", "walk", "north", "paper", "light", "small", "door", "key"]

# Both arms get the allocator settings that serve stock TRL best. Page faults otherwise take much of a step.
TUNED_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**36),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


@dataclass(frozen=True)
class Arm:
    trainer: str  # "vouchrl", or one of `peers.PEERS`
    prompt_tokens: int
    reply_tokens: int
    turns: int = 1
    groups: int = 1
    dull_groups: int = 0
    """How many groups of each step have equal rewards."""
    ragged: bool = False
    """Whether prompts vary in length, up to `prompt_tokens`."""
    steps: int = 3
    model: str = MODEL
    settings: dict[str, Any] = field(default_factory=dict)
    python: str = sys.executable

    def measure(self, allocator: dict[str, str] = TUNED_ALLOCATOR) -> dict[str, Any]:
        """Each step's seconds and resident memory, the peak memory, and the tokens that the last step trained on."""
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
        command = [*peers.launcher(self.trainer), self.python, __file__, json.dumps(asdict(self))]
        env = os.environ | quiet | allocator | peers.ENVIRONMENT.get(self.trainer, {})
        lines = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout.splitlines()
        return json.loads(next(line for line in lines if line.startswith(b'{"seconds"')))


def words(seed: object, count: int) -> str:
    """Text of `count` tokens. It is noise, so that a group's samples differ and share no more than their prompt."""
    return "".join(f" {word}" for word in random.Random(str(seed)).choices(WORDS, k=count))


class Turns(Environment):
    """An environment that costs nothing: 8 words of its own after each reply, and a random reward."""

    reward_names = ("noise",)
    conversational = True
    training_tasks = None

    def __init__(self, arm: Arm, template_tokens: int) -> None:
        self.arm, self.template_tokens = arm, template_tokens

    def play(self, episodes: Sequence[Any], policy: Any) -> None:
        for episode in episodes:
            text = words(episode.task, self.arm.prompt_tokens - self.template_tokens)
            policy.begin(episode, [{"role": "user", "content": text}])
            episode.scores["noise"] = random.random()
        for turn in range(1, self.arm.turns + 1):
            policy.reply(episodes)
            for episode in episodes:
                episode.actions.append({})
                if turn < self.arm.turns:
                    policy.observe(episode, {"role": "user", "content": words((episode.id, turn), 8)})


class PeerSampler(Sampler):
    """Samples a turn in whichever way a peer's trainer does."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def sample(self, requests: Sequence[Any]) -> list[Sample]:
        contexts = [request.context for request in requests]
        return [Sample(list(ids)) for ids in self._trainer._generate_single_turn(contexts, None, {}, 1)[0]]


def build(arm: Arm, folder: str) -> Any:
    # Unsloth patches the libraries, so it comes before them.
    model = peers.unsloth_model(arm.model, RANK, folder) if arm.trainer == "unsloth" else arm.model
    if arm.trainer == "vllm":
        peers.prepare_vllm()
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer

    import vouchrl
    from vouchrl.train.rollouts.chat import Chat
    from vouchrl.train.rollouts.policy import ChatPolicy

    least = "min_tokens" if arm.trainer == "vllm" else "min_new_tokens"
    checkpointing = "activation" if hasattr(trl.GRPOConfig, "activation_checkpointing") else "gradient"
    settings = {
        "use_cpu": not torch.accelerator.is_available(),
        "bf16": False,
        f"{checkpointing}_checkpointing": False,
        "disable_dropout": True,
        "per_device_train_batch_size": SAMPLES * arm.groups,
        "num_generations": SAMPLES,
        "max_completion_length": arm.reply_tokens,
        "generation_kwargs": {least: arm.reply_tokens},  # no early ends, so all arms do the same work
        "max_steps": arm.steps,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    args = trl.GRPOConfig(folder, **(settings | peers.SETTINGS.get(arm.trainer, {}) | arm.settings))
    tokenizer = AutoTokenizer.from_pretrained(arm.model, padding_side="left")
    adapter = LoraConfig(r=RANK, target_modules="all-linear") if isinstance(model, str) else None
    common = {"args": args, "processing_class": tokenizer, "peft_config": adapter}

    def noise(completions: list[Any], **_: Any) -> list[float]:
        return [0.0 if row // SAMPLES < arm.dull_groups else random.random() for row in range(len(completions))]

    shortest = arm.prompt_tokens // 2 if arm.ragged else arm.prompt_tokens
    lengths = random.Random(0).choices(range(shortest, arm.prompt_tokens + 1), k=arm.steps * arm.groups)
    data = Dataset.from_dict({"prompt": [words(row, length) for row, length in enumerate(lengths)]})
    if arm.turns == 1:
        kind = vouchrl.GRPOTrainer if arm.trainer == "vouchrl" else trl.GRPOTrainer
        return kind(model, noise, train_dataset=data, **common)

    chat = Chat(tokenizer, [tokenizer.eos_token_id], {})
    environment = Turns(arm, len(chat.encode_prompt([{"role": "user", "content": " a"}])) - 1)
    if arm.trainer == "vouchrl":
        from vouchrl.train.recipe.environment_trainer import environment_trainer

        return environment_trainer(model, environment, context=8192, **common)

    def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
        step = trainer.state.global_step
        episodes = [vouchrl.Episode(step, 0, sample, step, task=step) for sample in range(len(prompts))]
        environment.play(episodes, ChatPolicy(chat, PeerSampler(trainer), arm.reply_tokens, 8192))
        names = {"prompt_ids": "prompt_ids", "completion_ids": "completion_ids", "env_mask": "mask"}
        return {key: [getattr(e, name) for e in episodes] for key, name in names.items()} | {"logprobs": None}

    return trl.GRPOTrainer(model, noise, train_dataset=data, rollout_func=rollout, **common)


def main(arm: Arm, folder: str) -> dict[str, Any]:
    trainer = build(arm, folder)
    import psutil
    import torch
    from transformers import TrainerCallback

    seconds, resident = [], []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            seconds.append(time.perf_counter() - self.start)
            resident.append(psutil.Process().memory_info().rss / 2**20)

    trainer.add_callback(Clock())
    trainer.train()
    if torch.accelerator.is_available():
        peak = torch.accelerator.max_memory_allocated() / 2**20
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    tokens = sum(int(batch["prompt_mask"].sum() + batch["completion_mask"].sum()) for batch in trainer._buffered_inputs)
    return {"seconds": seconds, "resident_mib": resident, "peak_mib": peak, "tokens": tokens}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(main(Arm(**json.loads(sys.argv[1])), scratch)))
