"""The time to a fixed held-out score, for stock TRL and for a recipe with and without `refill` and `rest`.

A small model is first taught to copy 16 letters, and to write each capital as one of four digits. RL then pays only
for a copy with one of the rarer digits for every capital. At first a string without capitals is always solved and one
with several never is, so most groups have no signal.
"""

import argparse
import itertools
import json
import math
import random
import statistics
import string
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback

from vouchrl.train.recipe import Recipe
from vouchrl.train.recipe.planning import prepared

NAMES = ["<pad>", "<end>", "=", *string.ascii_letters, *string.digits]
CODES = {capital: random.Random(capital).sample(string.digits, 4) for capital in string.ascii_uppercase}
TAUGHT = (0.55, 0.15, 0.15, 0.15)
LENGTH = 16
DATA = {"split": (0, 0, 0, 1, 7, 7, 7, 7), "graded": range(8)}
"""How many capitals the training tasks have. The held-out ones have one."""
TRAINING_TASKS, HELD_OUT_TASKS, GROUPS, SAMPLES = 256, 104, 8, 8
STEPS_PER_SCORE = 4

ARMS: dict[str, dict[str, Any] | None] = {
    "stock": None,
    "vouchrl": {},
    "refill": {"refill": True},
    "rest": {"rest": True},
    "refill+rest": {"refill": True, "rest": True},
}
RATES = dict.fromkeys(ARMS, 4e-4) | {"rest": 2e-4}
"""The learning rates that `--rates` found best on other seeds. Stock TRL and `refill` take that of `vouchrl`."""

GRADER = """
def exact(completions, answer, **_):
    return [float(text == right) for text, right in zip(completions, answer)]
"""


def strings(luck: random.Random, count: int, mix: Sequence[int]) -> list[str]:
    """With each number of capitals in `mix` in turn. Those with one capital go through the alphabet."""
    texts, alphabet = [], itertools.cycle(string.ascii_uppercase)
    for number in itertools.islice(itertools.cycle(mix), count):
        capitals = [next(alphabet)] if number == 1 else luck.choices(string.ascii_uppercase, k=number)
        letters = capitals + luck.choices(string.ascii_lowercase, k=LENGTH - len(capitals))
        texts.append("".join(luck.sample(letters, LENGTH)))
    return texts


def copy_of(text: str, luck: random.Random | None = None) -> str:
    """The copy that is paid, or with `luck` one as the model was taught."""
    codes = (CODES.get(letter, [letter] * len(TAUGHT)) for letter in text)
    return "".join(luck.choices(own, TAUGHT)[0] if luck else own[-1] for own in codes)


def tokens(texts: list[str], luck: random.Random | None = None) -> torch.Tensor:
    return torch.tensor([[*map(NAMES.index, f"{text}={copy_of(text, luck)}"), NAMES.index("<end>")] for text in texts])


def teach(folder: Path) -> None:
    core = Tokenizer(models.WordLevel({name: number for number, name in enumerate(NAMES)}))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "num_attention_heads": 4}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(NAMES), pad_token_id=0, eos_token_id=1, bos_token_id=None, **sizes)
    )
    optimizer, luck, steps = torch.optim.AdamW(model.parameters()), random.Random(0), 600
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    for _ in range(steps):
        ids = tokens(strings(luck, 32, DATA["graded"]), luck)
        model(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) <= LENGTH, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


class Race(TrainerCallback):
    """Times training, without the time of scoring, until the held-out score reaches `goal` or `limit` seconds pass."""

    def __init__(self, goal: float, limit: float) -> None:
        self._goal, self._limit, self.seconds, self.scores = goal, limit, 0.0, []
        self._held_out = tokens(strings(random.Random("held out"), HELD_OUT_TASKS, [1]))

    @torch.no_grad()
    def _score(self, model: Any) -> float:
        """Greedy decoding gives the right copy exactly if each of its tokens is the likeliest one."""
        likeliest = model(input_ids=self._held_out).logits[:, LENGTH:-1].argmax(-1)
        return float((likeliest == self._held_out[:, LENGTH + 1 :]).all(1).float().mean())

    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        self.scores.append(self._score(model))
        self._since = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if not state.global_step % STEPS_PER_SCORE:
            self.seconds += time.perf_counter() - self._since
            self.scores.append(self._score(model))
            control.should_training_stop |= self.scores[-1] >= self._goal or self.seconds > self._limit
            self._since = time.perf_counter()


def race(arm: str, seed: int, rate: float, model: Path, options: argparse.Namespace) -> float:
    """The seconds to the goal, or infinity if it is not reached."""
    texts = strings(random.Random(seed), TRAINING_TASKS, DATA[options.data])
    rows = [{"prompt": f"{text}=", "answer": copy_of(text)} for text in texts]
    settings = {
        "seed": seed, "learning_rate": rate, "lr_scheduler_type": "constant", "max_steps": 10_000,
        "num_generations": SAMPLES, "per_device_train_batch_size": GROUPS * SAMPLES, "save_strategy": "no",
        "max_completion_length": LENGTH + 1, "generation_kwargs": {"min_new_tokens": LENGTH}, "use_cpu": True,
        "bf16": False, "activation_checkpointing": False, "disable_dropout": True, "disable_tqdm": True,
        "logging_steps": 1,
        **options.both,
    }  # fmt: skip
    with ExitStack() as stack:
        folder, how = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        if ARMS[arm] is None:
            exec(GRADER, graders := {})
            args = trl.GRPOConfig(str(folder), **settings)
            trainer = trl.GRPOTrainer(str(model), graders["exact"], args, Dataset.from_list(rows))
        else:
            (folder / "rewards.py").write_text(GRADER)
            (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            env = {"data": "train.jsonl", "reward": "rewards.py:exact"}
            recipe = Recipe(model=str(model), env=env, grpo=settings, sampling=ARMS[arm])
            trainer = stack.enter_context(prepared(recipe, folder, folder / "run", None, training=True)).trainer()
            how = {"watch": True}
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(clock := Race(options.goal, options.limit))
        trainer.train(**how)
    tied = statistics.fmean(entry["frac_reward_zero_std"] for entry in trainer.state.log_history if "reward" in entry)
    print(
        f"{arm}, seed {seed}, rate {rate:g}: {clock.scores[0]:.2f} to {clock.scores[-1]:.2f} in {clock.seconds:.1f} s "
        f"and {trainer.state.global_step} steps; {tied:.0%} of the groups first posed had no signal",
        flush=True,
    )
    return clock.seconds if clock.scores[-1] >= options.goal else math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder for the model, which is made if it is not there")
    parser.add_argument("--data", choices=DATA, default="split")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--rates", nargs="+", type=float, help="try each of these learning rates")
    parser.add_argument("--both", type=json.loads, default={}, help="GRPOConfig fields for all arms, as JSON")
    parser.add_argument("--goal", type=float, default=0.8)
    parser.add_argument("--limit", type=float, default=300, help="seconds after which a run gives up")
    options = parser.parse_args()
    if not options.model.exists():
        teach(options.model)
    times: dict[tuple[str, float], list[float]] = {}
    for seed in options.seeds:
        for arm in options.arms:
            for rate in options.rates or [RATES[arm]]:
                times.setdefault((arm, rate), []).append(race(arm, seed, rate, options.model.absolute(), options))
    for (arm, rate), own in times.items():
        print(f"{arm} at {rate:g}: median {statistics.median(own):.1f} s")


if __name__ == "__main__":
    main()
