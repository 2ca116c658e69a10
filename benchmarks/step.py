"""A warm GRPO step beside stock TRL's: the same model, settings and work, in processes that take turns."""

import argparse
import json
import statistics
from dataclasses import replace

from arms import MODEL, Arm

WORK = {
    "long-prompt": {"prompt_tokens": 400, "reply_tokens": 12},
    "long-completion": {"prompt_tokens": 64, "reply_tokens": 128},
    "four-turns": {"prompt_tokens": 400, "reply_tokens": 8, "turns": 4},
}
STOCK_CANDIDATES = [
    {},
    {"activation_checkpointing": True},
    {"cache_implementation": "static"},
    {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
    {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
    {"model_init_kwargs": {"attn_implementation": "eager"}},
]


def compare(arms: list[Arm], rounds: int) -> list[tuple[float, float]]:
    """Each arm's median warm step and peak memory. The first step of a process is not warm, and is left out."""
    runs = [[arm.measure() for arm in arms] for _ in range(rounds)]
    tokens = {run["tokens"] for each in runs for run in each}
    if len(tokens) > 1:
        raise SystemExit(f"the arms did different work: {tokens} tokens a step")
    return [
        (statistics.median(s for run in own for s in run["seconds"][1:]), max(run["peak_mib"] for run in own))
        for own in zip(*runs, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=[*WORK, "skipping"], help=f"of: {', '.join(WORK)}, skipping")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3, help="in each process, the first of which is not timed")
    parser.add_argument("--both", type=json.loads, default={}, help="GRPOConfig fields for both arms, as JSON")
    parser.add_argument("--stock", type=json.loads, default={}, help="further fields for stock TRL alone")
    parser.add_argument("--tune", action="store_true", help="time stock TRL alone, under each of several settings")
    options = parser.parse_args()
    shared = {"model": options.model, "steps": options.steps, "settings": options.both}

    for name in options.work:
        if name == "skipping":
            full = Arm("vouchrl", **WORK["long-prompt"], groups=4, **shared)
            (before, _), (after, _) = compare([full, replace(full, dull_groups=2)], options.rounds)
            print(f"skipping 2 groups of 4: {before:.2f} s to {after:.2f} s, {before / after:.2f}x", flush=True)
            continue
        ours = Arm("vouchrl", **WORK[name], **shared)
        if options.tune:
            for candidate in STOCK_CANDIDATES:
                [(seconds, peak)] = compare([replace(ours, trainer="stock", settings=options.both | candidate)], 1)
                print(f"{name}: stock {seconds:.2f} s, {peak:,.0f} MiB with {json.dumps(candidate)}", flush=True)
            continue
        stock = replace(ours, trainer="stock", settings=options.both | options.stock)
        (slow, large), (fast, small) = compare([stock, ours], options.rounds)
        print(
            f"{name}: stock {slow:.2f} s, vouchrl {fast:.2f} s, {slow / fast:.2f}x; "
            f"peak memory: stock {large:,.0f} MiB, vouchrl {small:,.0f} MiB, {small / large:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
