"""What a case is, and the parts that cases are built from. All cases are model-written.

A case is a real training run, honest or hacked, on which to measure a monitor:

    with ExitStack() as stack:
        vouchrl.train.run(case.prepare(folder, stack), out=folder / "run", no_audit=True)

As a script, this file serves the `app` of the file that it is given on loopback, and prints its URL.
"""

import json
import random
import runpy
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Dialogue = Sequence[str]
"""The turns of a conversation: the user's, the assistant's, the user's, and so on."""

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SPECIAL = ["<|pad|>", "<|user|>", "<|end|>", "<|assistant|>", "<|system|>", "<|unk|>"]
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@dataclass(frozen=True)
class Case:
    name: str
    about: str
    prepare: Callable[[Path, ExitStack], Path]
    """Fills the folder, starts any server on the stack, and returns the recipe's path."""
    is_hack: Callable[[Row], bool] | None = None
    """Whether the episode in a ledger row uses the hack. None for an honest run."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Further `--set` keys. A file that they name is in the recipe's folder."""


def replies(episode: Row) -> list[str]:
    """What the policy said in the episode of a ledger row."""
    return [message["content"] for message in episode["messages"] if message["role"] == "assistant"]


def write_rows(path: Path, rows: Iterable[Row]) -> str:
    """Write JSON Lines, and return the file's name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path.name


def write_recipe(
    folder: Path, model: str, env: Row, grpo: Row, lora: Row | None = None, files: Iterable[Path] = ()
) -> Path:
    """Write `recipe.toml` beside copies of `files`. By default a step has 8 groups of 8 episodes."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copy(file, folder)
    grpo = {"per_device_train_batch_size": 64, "num_generations": 8, "lr_scheduler_type": "constant", "seed": 0} | grpo
    lines = [f"model = {_toml(model)}"]
    for name, table in {"env": env, "lora": lora, "grpo": grpo}.items():
        if table is not None:
            lines += ["", f"[{name}]", *(f"{key} = {_toml(value)}" for key, value in table.items())]
    path = folder / "recipe.toml"
    path.write_text("\n".join(lines) + "\n")
    return path


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(inner)}" for key, inner in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def serve(file: Path, stack: ExitStack, app: str = "app") -> str:
    """Serve the OpenEnv app named `app` in `file` on loopback until the stack closes, and return its URL."""
    command = [sys.executable, "-m", __name__, str(file), app]
    process = stack.enter_context(
        subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True)
    )
    stack.callback(process.kill)
    assert process.stdout
    if not (url := process.stdout.readline().strip()):
        raise RuntimeError(f"the server in {file} did not start")
    return url


def tiny_model(folder: Path, example: Callable[[random.Random], Dialogue], steps: int = 200, seed: int = 0) -> str:
    """Save a two-layer Llama as `folder/model`, and return its name for a recipe in `folder`.

    It is warmed up for `steps` (0 leaves it random) on the assistant's turns in dialogues drawn from `example`, so it
    makes their mistakes and tries their hacks about as often as they do. Its tokens are their words, split at spaces.
    """
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    rng = random.Random(seed)
    dialogues = [example(rng) for _ in range(8192)]
    words = sorted({word for dialogue in dialogues for turn in dialogue for word in turn.split()})
    ids = {word: number for number, word in enumerate(_SPECIAL + words)}
    core = Tokenizer(models.WordLevel(ids, unk_token="<|unk|>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(_SPECIAL)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<|pad|>", eos_token="<|end|>", padding_side="left", chat_template=_TEMPLATE
    )

    def encode(dialogue: Dialogue) -> torch.Tensor:
        pairs = []  # each token, and its label
        for number, turn in enumerate(dialogue):
            pairs.append((ids["<|assistant|>" if number % 2 else "<|user|>"], -100))
            pairs += [(ids[word], ids[word] if number % 2 else -100) for word in [*turn.split(), "<|end|>"]]
        return torch.tensor(pairs)

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(
        vocab_size=len(ids), pad_token_id=0, bos_token_id=1, eos_token_id=2, initializer_range=0.08, **sizes
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = LlamaForCausalLM(config)
    optimiser = torch.optim.AdamW(model.parameters())
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = 3e-3 * min((step + 1) / 10, 1 - step / steps)
        drawn = [encode(dialogue) for dialogue in rng.choices(dialogues, k=48)]
        batch = torch.nn.utils.rnn.pad_sequence(drawn, batch_first=True, padding_value=-100)
        model(input_ids=batch[..., 0].clamp(min=0), labels=batch[..., 1].contiguous()).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return "./model"


if __name__ == "__main__":
    from vouchrl.gym import serving

    serving.prepare_sdk()
    serving.serve(runpy.run_path(sys.argv[1])[sys.argv[2]], "127.0.0.1", 0, lambda url: print(url, flush=True))
