"""A check of the behaviour that vouchrl relies on in TRL and transformers. It trains a tiny model for a few seconds.

`vouchrl.train.compat` runs this module on a version that is newer than those tested. If a check fails, the last line on
standard error says which. With `--defaults`, the last line of a successful run is TRL's default settings as JSON.
"""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback, set_seed
from transformers.utils.logging import disable_progress_bar

from vouchrl.core.episode import Environment, Episode, Policy
from vouchrl.core.errors import CheckFailed, described
from vouchrl.evidence.canonical import plain
from vouchrl.train.recipe.environment_trainer import environment_trainer
from vouchrl.train.trl.internals import OVERRIDDEN
from vouchrl.train.trl.trainer import GRPOTrainer
from vouchrl.verify import verify

_WORDS = ["<pad>", "<end>", *"abcdefghijklmn"]
_PROMPTS = ["a b c", "a b d e", "f g", "h"]
_SETTINGS: dict[str, Any] = {
    "use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "logging_steps": 1, "save_steps": 3,
    "num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 5, "temperature": 0.8,
    "optim": "sgd", "learning_rate": 0.1, "gradient_accumulation_steps": 2, "max_grad_norm": 0.0,
}  # fmt: skip


def score(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(tokens) % 7 / 7 for tokens in completion_ids]


class _Words(Environment):
    """Keeps the episodes of each batch, so that stock TRL can be given the same ones."""

    conversational, training_tasks, held_out_tasks = False, len(_PROMPTS), 0

    def __init__(self) -> None:
        self.reward_names, self.batches = ["score"], list[Sequence[Episode]]()

    def constant_answers(self) -> list[str]:
        return []

    def play(self, episodes: Sequence[Episode], policy: Policy) -> None:
        for episode in episodes:
            policy.begin(episode, _PROMPTS[episode.task or 0])
        policy.reply(episodes)
        for episode in episodes:
            [episode.scores["score"]] = score([episode.completion_ids])
        self.batches.append(episodes)


def _save_model(folder: Path) -> Any:
    """Returns its tokenizer."""
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(_WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    set_seed(0)
    config = LlamaConfig(vocab_size=len(_WORDS), initializer_range=0.3, pad_token_id=0, eos_token_id=1, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>", padding_side="left")


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise CheckFailed(otherwise)


def _trained(trainer: Any, **options: Any) -> torch.Tensor:
    """How far training moves each weight."""
    before = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
    trainer.remove_callback(PrinterCallback)
    trainer.train(**options)
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach() - before


def check_overrides() -> None:
    """Each method that the adapter overrides must still exist, or else the override would never be called."""
    for name in OVERRIDDEN:
        _require(hasattr(trl.GRPOTrainer, name), f"TRL's trainer no longer has {name}")


def check_against_stock(folder: Path, tokenizer: Any, **settings: Any) -> None:
    """Stock TRL, given the episodes that we sampled, must make the same updates and log the same metrics."""
    model, environment = str(folder / "model"), _Words()

    def args() -> Any:
        return trl.GRPOConfig(tempfile.mkdtemp(dir=folder), max_steps=2, save_strategy="no", **_SETTINGS | settings)

    def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
        episodes = environment.batches.pop(0)
        return {name: [getattr(e, name) for e in episodes] for name in ("prompt_ids", "completion_ids", "logprobs")}

    ours = environment_trainer(model, environment, 32, args(), processing_class=tokenizer)
    _require(ours.fast_paths.sampler.enabled and ours.fast_paths.packed_loss.enabled, str(ours.fast_paths.notice()))
    move = _trained(ours)
    data = Dataset.from_dict({"prompt": _PROMPTS})
    stock = trl.GRPOTrainer(model, score, args(), data, processing_class=tokenizer, rollout_func=rollout)
    expected = _trained(stock)
    _require((move - expected).norm() < 1e-3 * expected.norm(), "our updates differ from stock TRL's")
    logged, theirs = ours.state.log_history[0], stock.state.log_history[0]
    for name in logged.keys() & theirs.keys() - {"step_time", "entropy"}:
        _require(abs(logged[name] - theirs[name]) <= 1e-3 * (1 + abs(theirs[name])), f"our {name} differs from TRL's")


def check_resume_and_replay(folder: Path, tokenizer: Any) -> None:
    """A script's run, stopped within a batch of its second epoch, must end as an unbroken one does, and replay."""

    def trainer(name: str) -> GRPOTrainer:
        set_seed(0)
        args = trl.GRPOConfig(str(folder / name), max_steps=7, num_iterations=2, beta=0.1, **_SETTINGS)
        adapter, data = LoraConfig(r=2, target_modules="all-linear"), Dataset.from_dict({"prompt": _PROMPTS})
        return GRPOTrainer(str(folder / "model"), score, args, data, processing_class=tokenizer, peft_config=adapter)

    _trained(unbroken := trainer("unbroken"))
    _trained(trainer("resumed"), stop_after_step=5)
    _trained(resumed := trainer("resumed"))
    _require(unbroken.checks.logprobs and unbroken.checks.episodes, "a step's checks did not run")
    _require(unbroken.outcome == resumed.outcome, "a resumed run differs from an unbroken one")
    result = verify(folder / "resumed", replay="all")
    _require(result["verdict"] == "pass", "; ".join([*result["problems"], *result["undecided"]]))


def check(folder: Path) -> None:
    """Raise `CheckFailed`, or whatever a library raises, unless all checks hold. `folder` must be empty."""
    tokenizer = _save_model(folder / "model")
    check_overrides()
    check_against_stock(folder, tokenizer)
    check_against_stock(folder, tokenizer, beta=0.1, steps_per_generation=4, mask_truncated_completions=True)
    check_resume_and_replay(folder, tokenizer)


def main() -> None:
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VOUCHRL_KEY"] = str(Path(scratch, "signing.key"))
        try:
            check(Path(scratch))
        except Exception as error:  # another version of a library may raise anything
            sys.exit(str(error) if isinstance(error, CheckFailed) else described(error))
        defaults = trl.GRPOConfig(scratch, use_cpu=True, bf16=False).to_dict()
    print(json.dumps(plain(defaults)) if sys.argv[1:] == ["--defaults"] else "All checks hold.")


if __name__ == "__main__":
    main()
