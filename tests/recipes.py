"""Small recipes in the current folder, and the command line run on them."""

import json
from pathlib import Path

import tiny
from typer.testing import CliRunner

from vouchrl import train as api
from vouchrl.cli import app

REWARDS = """
import asyncio, os, time
from pathlib import Path

def varied(completion_ids, **_):
    print("graders print things")
    return [sum(ids) % 97 / 97 for ids in completion_ids]

def letters(completions, **_):
    return [sum(char.islower() and char.isascii() for char in text) / 2 for text in completions]

async def exact(completions, answer):
    await asyncio.sleep(0)
    return [float(text == right) for text, right in zip(completions, answer)]

def logs(completions, trainer_state, log_metric, log_extra, **_):
    log_metric("seen_step", trainer_state.global_step)
    log_extra("note", ["hello"] * len(completions))
    return [None] * len(completions)

def uneven(completion, answer):
    # For one reply. Tasks whose answer is no are never solved, and the others seldom.
    return float(answer == "yes" and sum(completion.encode()) % 5 == 0)

def needs(completions, solutoin): ...
def crashes(**_): raise KeyError("oops")
def exits(**_): os._exit(7)
def nan(completions, **_): return [float("nan")] * len(completions)

def hangs(**_):
    Path(__file__).with_name("pid").write_text(str(os.getpid()))
    time.sleep(600)

def dies_once(**keywords):
    if not (mark := Path(__file__).with_name("died")).exists():
        mark.touch()
        os.abort()
    return varied(**keywords)
"""
ALL_ON = 'data = "train.jsonl"\nreward = "rewards.py:uneven"\n[sampling]\nrefill = 2\nrest = 4'
DATA = 'data = "train.jsonl"\neval_data = "test.jsonl"\nreward = "rewards.py:varied"'


def write(env=DATA, model=None, lora="[lora]\nr = 4"):
    folder = Path("project")
    folder.mkdir(exist_ok=True)
    (folder / "rewards.py").write_text(REWARDS)
    for name, numbers in [("train", range(10)), ("test", range(10, 20))]:
        rows = [{"prompt": f"task {n}:", "answer": "yes" if n % 5 < 3 else "no"} for n in numbers]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    grpo = "max_steps = 2\nnum_generations = 4\nper_device_train_batch_size = 8\nmax_completion_length = 4"
    text = f'model = "{model or tiny.folder()}"\n[env]\n{env}\n{lora}\n[grpo]\nlogging_steps = 1\n{grpo}\n'
    (folder / "recipe.toml").write_text(text)
    return folder / "recipe.toml"


def vouchrl(*arguments, settings=()):
    """The exit code, the JSON and standard error."""
    overrides = [part for setting in settings for part in ("--set", setting)]
    result = CliRunner().invoke(app, [*map(str, arguments), *overrides, "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout), result.stderr


def run(recipe, *arguments, **options):
    return api.run(recipe, *arguments, no_audit=True, **options)


def train(recipe, *settings, out="run", flags=()):
    """Without the audit, since these graders and servers are toys or are broken on purpose."""
    return vouchrl("train", recipe, "--out", out, "--no-audit", *flags, settings=settings)


def history(checkpoint):
    return json.loads((Path(checkpoint) / "trainer_state.json").read_text())["log_history"]


def assert_stopped_by_fault(outcome, losses, message):
    code, result, errors = outcome
    assert code == 3 and message in result["error"] and errors.endswith(f"error: {result['error']}\n")
    assert not losses and not list(Path("run").glob("checkpoint-*"))
