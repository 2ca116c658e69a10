"""A step with and without `[sampling] overlap`, where replies are uneven and grading takes as long as sampling."""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from arms import MODEL, RANK, SAMPLES
from transformers import PrinterCallback

from vouchrl.runs.events import read_events
from vouchrl.train.allocator import keep_freed_memory
from vouchrl.train.recipe import Recipe
from vouchrl.train.recipe.planning import prepared

GROUPS = 2
QUESTIONS = [
    "What is the capital of France?", "Name a fruit.", "Say hello.", "What is two and two?", "Why is ice slippery?",
    "Which planet is the largest?", "Thank me for a gift.", "What do bees make?",
]  # fmt: skip
GRADERS = """
import os, time

def of_a_reply(completion):
    time.sleep(float(os.environ["SECONDS_FOR_A_REPLY"]))
    return sum(completion.encode()) % 97 / 97

def of_a_batch(completions, **_):
    return [of_a_reply(messages[0]["content"]) for messages in completions]
"""
MODES = {"replies": "of_a_batch", "groups": "of_a_batch", "auto": "of_a_reply"}


def train(options: argparse.Namespace, grader: str, overlap: str, wait: float) -> dict[str, Any]:
    os.environ["SECONDS_FOR_A_REPLY"] = str(wait)
    with tempfile.TemporaryDirectory() as scratch:
        folder, playing, lengths = Path(scratch), [], []
        (folder / "rewards.py").write_text(GRADERS)
        rows = [json.dumps({"prompt": [{"role": "user", "content": text}]}) for text in QUESTIONS]
        (folder / "train.jsonl").write_text("\n".join(rows))
        env = {"data": "train.jsonl", "reward": f"rewards.py:{grader}"}
        grpo = {
            "max_steps": options.steps,
            "max_completion_length": options.tokens,
            "gradient_accumulation_steps": GROUPS,
        }
        recipe = Recipe(model=options.model, env=env, lora={"r": RANK}, grpo=grpo, sampling={"overlap": overlap})
        with prepared(recipe, folder, folder / "run", None, training=True) as setup:
            trainer, environment = setup.trainer(), setup.tasks.environment

            def timed(episodes: Any, policy: Any, play: Any = environment.play) -> None:
                began = time.perf_counter()
                play(episodes, policy)
                playing.append(time.perf_counter() - began)
                lengths.extend(len(episode.completion_ids) for episode in episodes)

            environment.play = timed
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        step = statistics.fmean(event["seconds"] for event in read_events(folder / "run", "step"))
    return {"step": step, "playing": statistics.fmean(playing), "lengths": lengths, **trainer.outcome}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=96, help="the most in a reply")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    options = parser.parse_args()
    keep_freed_memory()
    free = train(options, "of_a_reply", "off", 0)
    wait, quartiles = free["playing"] / (GROUPS * SAMPLES), statistics.quantiles(free["lengths"])
    print(f"sampling takes {free['playing']:.1f} s of {free['step']:.1f} s; the lengths' quartiles are {quartiles}")
    off = train(options, "of_a_reply", "off", wait)
    for overlap in options.modes:
        on = train(options, MODES[overlap], overlap, wait)
        weights = "the same" if on["weights_sha256"] == off["weights_sha256"] else "OTHER"
        print(
            f"{overlap}: {off['step']:.1f} s to {on['step']:.1f} s, {off['step'] / on['step']:.2f}x, {weights} weights"
        )


if __name__ == "__main__":
    main()
