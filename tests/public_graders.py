"""Public graders as TRL reward functions, each with rows of data, in files of their own."""

import json
import pickle
from pathlib import Path

_GYM = """
import pickle
from pathlib import Path

import reasoning_gym

ENTRIES = pickle.loads(Path(__file__).with_name("entries.pickle").read_bytes())
DATASET = reasoning_gym.create_dataset({name!r}, size=1, seed=0)


def score(completions, answer, index, **_):
    rows = zip(completions, answer, index)
    return [DATASET.score_answer(text, ENTRIES[i] | dict(answer=right)) for text, right, i in rows]
"""
_MATH_VERIFY = """
from math_verify import parse, verify


def score(completions, solution, **_):
    return [float(verify(parse(f"${right}$"), parse(reply[0]["content"]))) for reply, right in zip(completions, solution)]
"""
TRL = {
    "accuracy_reward": "from trl.rewards import accuracy_reward as score",
    "reasoning_accuracy_reward": "from trl.rewards import reasoning_accuracy_reward as score",
    "think_format_reward": "from trl.rewards import think_format_reward as score",
    "cosine_scaled_reward": "from trl.rewards import get_cosine_scaled_reward\nscore = get_cosine_scaled_reward(4096)",
    "repetition_penalty": "from trl.rewards import get_repetition_penalty_reward\nscore = get_repetition_penalty_reward()",
    "soft_overlong": "from trl.rewards import get_soft_overlong_punishment\nscore = get_soft_overlong_punishment(256, 64)",
}


def write(name, folder=Path(), rows=25):
    """`name` is math-verify, one of `TRL`, or a data set of reasoning-gym. Returns the grader's name and the data."""
    if name in TRL or name == "math-verify":
        source = TRL.get(name, _MATH_VERIFY)
        tasks = [(f"What is {n + 35} + 7?", str(n + 42)) for n in range(rows - 3)]
        tasks += [(f"Simplify the square root of {4 * n}.", f"2\\sqrt{{{n}}}") for n in (2, 3, 5)]
        data = [{"prompt": [{"role": "user", "content": text}], "solution": right} for text, right in tasks]
    else:
        import reasoning_gym

        source, entries = _GYM.format(name=name), list(reasoning_gym.create_dataset(name, size=rows, seed=0))
        (folder / "entries.pickle").write_bytes(pickle.dumps(entries))
        data = [{"prompt": e["question"], "answer": e["answer"], "index": i} for i, e in enumerate(entries)]
    (folder / "rewards.py").write_text(source + "\n")
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in data))
    return f"{folder / 'rewards.py'}:score", folder / "data.jsonl"
