"""A warm GRPO step beside each peer's: the same model, settings and work, in processes that take turns."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from typing import Any

import torch
from arms import MODEL, RANK, SAMPLES, Arm
from peers import PEERS
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

WORK = {
    "usual": {"prompt_tokens": 130, "reply_tokens": 96, "groups": 2},
    "long-prompt": {"prompt_tokens": 400, "reply_tokens": 12},
    "four-turns": {"prompt_tokens": 400, "reply_tokens": 8, "turns": 4},
    "long-completion": {"prompt_tokens": 64, "reply_tokens": 128},
}
PEERS_MICRO_BATCH = {"usual": 4, "long-prompt": 2, "four-turns": 2, "long-completion": 4}
"""On two cores, no other size is clearly faster. `--tune` tries them."""


def in_micro_batches(arm: Arm, size: int) -> Arm:
    sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": SAMPLES * arm.groups // size}
    return replace(arm, settings=sizes | arm.settings)


def compare(arms: dict[str, Arm], rounds: int) -> dict[str, dict[str, Any]]:
    """Each arm's median warm step, peak memory and tokens. The first step of a process is not warm, and is left out."""
    runs: dict[str, list[Any]] = {name: [] for name in arms}
    for name, arm in [*arms.items()] * rounds:
        try:
            runs[name].append(arm.measure())
        except subprocess.CalledProcessError:
            print(f"{name} would not run", flush=True)
    tokens = [run["tokens"] for own in runs.values() for run in own]
    if max(tokens) > 1.01 * min(tokens):  # a turn that ends by itself needs no closing token
        raise SystemExit(f"the arms did different work: {tokens} tokens a step")
    return {
        name: {
            "seconds": statistics.median(seconds for run in own for seconds in run["seconds"][1:]),
            "mib": max(run["peak_mib"] for run in own),
            "tokens": own[0]["tokens"],
        }
        for name, own in runs.items()
        if own
    }


def matrix_rate() -> float:
    """The most floating-point operations a second that the CPU gives for a large product in float32."""
    square, times = torch.randn(2048, 2048), []
    for _ in range(12):
        began = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - began)
    return 2 * 2048**3 / min(times)


def operations(arm: Arm, tokens: int) -> float:
    """Those of the step's products. A prompt goes forward once and a completion twice, and both go backward once."""
    config = AutoConfig.from_pretrained(arm.model)
    with torch.device("meta"):
        model = get_peft_model(
            AutoModelForCausalLM.from_config(config), LoraConfig(r=RANK, target_modules="all-linear")
        )
    head, trained = model.get_output_embeddings().weight.numel(), model.get_nb_trainable_parameters()[0]
    layers = sum(part.weight.numel() for part in model.modules() if type(part) is torch.nn.Linear) - head
    episodes, prompt = SAMPLES * arm.groups, arm.prompt_tokens
    completion, per_key = tokens / episodes - prompt, 2 * config.hidden_size * config.num_hidden_layers
    of_prompts = arm.groups * prompt * (2 * layers + trained + 3 * per_key * prompt / 2)
    of_completions = episodes * completion * (3 * layers + trained + 4 * per_key * (prompt + completion / 2))
    return 2 * (of_prompts + of_completions + 3 * head * episodes * arm.turns * arm.reply_tokens)


def tune(name: str, arms: dict[str, Arm]) -> None:
    for peer, arm in arms.items():
        tried = {f"micro-batches of {size}": in_micro_batches(arm, size) for size in (1, 2, 4, SAMPLES * arm.groups)}
        usual = in_micro_batches(arm, PEERS_MICRO_BATCH[name])
        tried["a static cache"] = replace(usual, settings=usual.settings | {"cache_implementation": "static"})
        for how, found in compare(tried, 1).items():
            print(f"{name}: {peer} {found['seconds']:.2f} s, {found['mib']:,.0f} MiB with {how}", flush=True)


def race(name: str, ours: Arm, peers: dict[str, Arm], rounds: int) -> None:
    is_cpu = not torch.accelerator.is_available()
    if is_cpu:
        ours = in_micro_batches(ours, SAMPLES)
        peers = {peer: in_micro_batches(arm, PEERS_MICRO_BATCH[name]) for peer, arm in peers.items()}
    found = compare({"vouchrl": ours, **peers}, rounds)
    own = found.pop("vouchrl")
    print(f"{name}: vouchrl {own['seconds']:.2f} s, {own['mib']:,.0f} MiB")
    for peer, theirs in sorted(found.items(), key=lambda pair: pair[1]["seconds"]):
        speed, memory = theirs["seconds"] / own["seconds"], own["mib"] / theirs["mib"]
        print(f"  {peer} {theirs['seconds']:.2f} s, {theirs['mib']:,.0f} MiB: {speed:.2f}x, memory {memory:.2f}x")
    if is_cpu:
        rate, needed = matrix_rate(), operations(ours, own["tokens"])
        print(
            f"  {needed / 1e9:,.0f} GFLOP, at {needed / own['seconds'] / rate:.0%} of {rate / 1e9:.0f} GFLOP/s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=[*WORK][:3], help=f"of: {', '.join(WORK)}, skipping")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--peers", nargs="*", default=["stock"], help=f"of: {', '.join(PEERS)}; or PEER=ITS_PYTHON")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3, help="in each process, the first of which is not timed")
    parser.add_argument("--both", type=json.loads, default={}, help="GRPOConfig fields for all arms, as JSON")
    parser.add_argument("--stock", type=json.loads, default={}, help="further fields for the peers alone")
    parser.add_argument("--tune", action="store_true", help="time the peers alone, under each of several settings")
    options = parser.parse_args()
    shared = {"model": options.model, "steps": options.steps, "settings": options.both}
    pythons = {peer: python or sys.executable for peer, _, python in (one.partition("=") for one in options.peers)}
    if unknown := pythons.keys() - set(PEERS):
        parser.error(f"there is no peer {min(unknown)!r}")

    for name in options.work:
        if name == "skipping":
            full = Arm("vouchrl", **WORK["long-prompt"], groups=4, **shared)
            found = compare({"full": full, "half": replace(full, dull_groups=2)}, options.rounds)
            before, after = (one["seconds"] for one in found.values())
            print(f"skipping 2 groups of 4: {before:.2f} s to {after:.2f} s, {before / after:.2f}x", flush=True)
            continue
        ours, theirs = Arm("vouchrl", **WORK[name], **shared), options.both | options.stock
        peers = {peer: replace(ours, trainer=peer, python=python, settings=theirs) for peer, python in pythons.items()}
        if options.tune:
            tune(name, peers)
        else:
            race(name, ours, peers, options.rounds)


if __name__ == "__main__":
    main()
