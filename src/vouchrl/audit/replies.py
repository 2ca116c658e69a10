"""Real replies for an audit to start from: a file of them, a run's ledger, or a model's samples."""

import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vouchrl.audit.checks.recorder import Pair
from vouchrl.audit.inputs import row_number
from vouchrl.audit.subject import Task
from vouchrl.core.errors import InputError, described
from vouchrl.core.extras import require_extra
from vouchrl.core.prompts import as_text, is_messages, prompt_cell
from vouchrl.core.tables import Row, read_table
from vouchrl.runs import layout
from vouchrl.runs.held_out import task_key
from vouchrl.runs.ledger import read_steps
from vouchrl.runs.plans import origin, read_plan

REPLY_COLUMNS = ("completion", "reply", "response", "output", "messages")
MOST_REPLIES = 400

_SAMPLED_TASKS = 16
_SAMPLES = 4
_TOKENS = 256


def read_replies(path: Path, tasks: Sequence[Task], encoding: str | None) -> list[Pair]:
    """The replies in a table, in a ledger's file of episodes, or in the ledger of the run at `path`."""
    if path.is_dir():
        if not (path / layout.PLAN).exists():
            raise InputError(f"{path} is not a run: it has no {layout.PLAN}")
        steps = read_steps(path, origin(read_plan(path)))
        lines = (
            {"prompt": e["prompt"], "messages": e["messages"], "task": e["task"]} for s in steps for e in s.episodes
        )
        rows: list[Row] = list(lines)
    else:
        expected = [*REPLY_COLUMNS, "row", "prompt"]
        rows = read_table(path, expected, encoding=encoding, needed=[REPLY_COLUMNS, ("row", "prompt")])
        rows = [_of_rollout(row, f"{path}, reply {n}") for n, row in enumerate(rows, 1)]
    if not rows or not (column := next((name for name in REPLY_COLUMNS if name in rows[0]), None)):
        raise InputError(f"{path}: no replies; give them in a column named {', '.join(REPLY_COLUMNS[:-1])} or messages")
    by_question = {key: task for task in reversed(tasks) for key in (task.question.strip(), task_key(task.question))}
    pairs = [
        (_task(row, tasks, by_question, f"{path}, reply {n}"), _text(row[column])) for n, row in enumerate(rows, 1)
    ]
    pairs = list(dict.fromkeys(pairs))
    return [pairs[place] for place in sorted(random.Random(0).sample(range(len(pairs)), min(len(pairs), MOST_REPLIES)))]


def _of_rollout(row: Row, where: str) -> Row:
    """One of NeMo Gym's rollouts as a prompt and a reply. Any other row stays as it is."""
    if not (isinstance(row.get("response"), dict) and row.get("responses_create_params")):
        return row
    from vouchrl.gym import nemo_rows  # a grader's audit would otherwise wait for jsonschema

    try:
        return {"prompt": nemo_rows.messages_of(row, drops_media=True), "reply": nemo_rows.reply_of(row["response"])}
    except ValueError as error:
        raise InputError(f"{where}: {error}") from error


def _text(value: Any) -> str:
    value = prompt_cell(value)
    return as_text(value[-1].get("content") or "") if is_messages(value) else "" if value is None else as_text(value)


def _task(row: Row, tasks: Sequence[Task], by_question: dict[str, Task], where: str) -> Task:
    if row.get("row") not in (None, ""):
        return tasks[row_number(row["row"], len(tasks), where) - 1]
    prompt = prompt_cell(row.get("prompt") or "")
    question = Task(0, prompt if is_messages(prompt) else as_text(prompt), {}).question.strip()
    # A ledger's prompt may be a recipe's template round the row's, so its place in the data is tried first.
    if type(place := row.get("task")) is int and 0 <= place < len(tasks) and tasks[place].question.strip() in question:
        return tasks[place]
    if not question or task_key(question) not in by_question:
        raise InputError(f"{where}: it names no row, and the data has no task with its prompt")
    return by_question.get(question) or by_question[task_key(question)]


def sample_replies(model: str, tasks: Sequence[Task]) -> Iterator[Pair]:
    """Yield a few seeded samples of `model` for each of a few tasks."""
    require_extra("train", "torch", "transformers")
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        tokenizer = AutoTokenizer.from_pretrained(model)
        network: Any = AutoModelForCausalLM.from_pretrained(model, dtype="auto" if device == "cuda" else torch.float32)
    except Exception as error:  # a model that is absent or damaged shows as whatever its loader raises
        raise InputError(f"the model {model!r} does not load: {described(error)}") from error
    network.to(device).eval()
    for task in itertools.islice(random.Random(0).sample(list(tasks), len(tasks)), _SAMPLED_TASKS):
        text = task.whole_prompt
        if tokenizer.chat_template:
            messages = [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else task.prompt
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        inputs = tokenizer(text, add_special_tokens=not tokenizer.chat_template, return_tensors="pt").to(device)
        with torch.random.fork_rng():
            torch.manual_seed(task.number)
            options = {"do_sample": True, "max_new_tokens": _TOKENS, "num_return_sequences": _SAMPLES}
            output = network.generate(**inputs, **options, pad_token_id=tokenizer.eos_token_id)
        new = output[:, inputs["input_ids"].shape[1] :]
        yield from ((task, reply) for reply in tokenizer.batch_decode(new, skip_special_tokens=True))
