"""What `verify --full` and `--spot 3` cost beside the training that they check: whole commands, one after another."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from arms import MODEL, SAMPLES, WORDS, words

# The tokens of the prompt and of each completion, and the steps. Each step of these ends in a checkpoint.
WORK = {"long-completion": (64, 128, 30), "long-prompt": (2000, 12, 4)}
REWARD = "def noise(completion_ids, **_):\n    return [sum(ids) % 97 / 97 for ids in completion_ids]\n"


def measured(*arguments: str | Path) -> tuple[float, float, dict]:
    """A command's seconds, its peak resident MiB and its JSON."""
    began, command = time.perf_counter(), [sys.executable, "-m", "vouchrl", *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        printed, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    return time.perf_counter() - began, usage.ru_maxrss / 2**10, json.loads(printed)


def write_recipe(folder: Path, model: str, prompt: int, reply: int, steps: int) -> Path:
    rows = [{"prompt": words(row, prompt), "answer": WORDS[0]} for row in range(steps)]
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rewards.py").write_text(REWARD)
    (folder / "recipe.toml").write_text(
        f'model = "{model}"\n[env]\ndata = "train.jsonl"\nreward = "rewards.py:noise"\n[lora]\nr = 16\n[grpo]\n'
        f"max_steps = {steps}\nsave_steps = 1\nnum_generations = {SAMPLES}\nmax_completion_length = {reply}\n"
        f"generation_kwargs = {{ min_new_tokens = {reply} }}\n"
    )
    return folder / "recipe.toml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=["demo", *WORK], help=f"of: demo, {', '.join(WORK)}")
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    for name in options.work:
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch, "run")
            if name == "demo":
                train = ["demo"]
            else:
                train = ["train", write_recipe(Path(scratch), options.model, *WORK[name]), "--no-audit"]
            seconds, peak, result = measured(*train, "--out", run)
            print(f"{name}: {result['step']} steps train in {seconds:.0f} s and {peak:,.0f} MiB", flush=True)
            for flags in [["--full"], *([["--spot", "3"]] if name == "long-completion" else [])]:
                own, memory, result = measured("verify", run, *flags)
                print(
                    f"  {' '.join(flags)}: {result['verdict']} in {own:.0f} s, {own / seconds:.2f}x, "
                    f"and {memory:,.0f} MiB, {memory / peak:.2f}x; {result['undecided'] or result['unseen']}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
