"""Private parts of TRL and transformers that the rest of the trainer needs, and those that differ by version."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from transformers import TrainingArguments
from trl.trainer import utils

from vouchrl.train.fast.head import frozen_head

CONFIG_ORIGIN = ("_from_model_config", "_name_or_path")
"""The keys of a model's configurations that only say where those came from."""

CHECKPOINTING = ("gradient", "activation")[hasattr(TrainingArguments, "activation_checkpointing")] + "_checkpointing"
"""The name of the setting, which differs between the supported versions of transformers."""

OVERRIDDEN = (
    "_calculate_rewards", "_compute_loss", "_generate", "_generate_and_score_completions", "_generate_single_turn",
    "_get_grad_norm", "_get_output_dir", "_get_per_token_logps_and_entropies", "_get_train_sampler", "_load_best_model",
    "_load_from_checkpoint", "_load_optimizer_and_scheduler", "_prepare_inputs", "_run_epoch", "_save",
    "_save_checkpoint", "_send_telemetry",
)  # fmt: skip
"""The private methods of TRL's trainer that ours overrides."""

_HOOKS = {
    "advantages": ["_generate_and_score_completions"],
    "rewards": ["_calculate_rewards"],
    "updates": ["_compute_loss", "compute_loss", "create_optimizer", "create_scheduler"],
    "tasks": ["_generate_and_score_completions", "_get_train_sampler", "_prepare_inputs", "get_train_dataloader"],
    "text": ["_generate", "_generate_and_score_completions", "_tokenize_prompts"],
    "samples": ["_generate", "_generate_and_score_completions", "_generate_single_turn"],
}
_HEAD_TAKES = (
    "hidden", "weight", "bias", "targets", "temperature", "chunk_size", "final_logit_softcapping", "logit_scale",
    "outputs", "support_ids", "score_ids",
)  # fmt: skip
_LIBRARIES = ("accelerate", "peft", "torch", "transformers", "trl", "vouchrl")


def _is_foreign(function: Any) -> bool:
    """Whether `function`, or one that it wraps, is a mock or was written outside vouchrl and its libraries."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    return package not in _LIBRARIES or (hasattr(function, "__wrapped__") and _is_foreign(function.__wrapped__))


def overrides(trainer: Any) -> dict[str, list[str]]:
    """For each of TRL's jobs that a script has replaced, such as "advantages", the names of the replacements."""
    found: dict[str, list[str]] = {}
    for job, methods in _HOOKS.items():
        for function in filter(_is_foreign, (getattr(trainer, method) for method in methods)):
            found.setdefault(job, []).append(getattr(function, "__qualname__", type(function).__name__))
    return found


def generate_is_replaced(model: Any) -> bool:
    """Whether `generate` is wrapped or replaced, on the model or on any layer of PEFT's wrapping."""
    layers = [model, model.base_model, model.get_base_model()] if hasattr(model, "get_base_model") else [model]
    return any(_is_foreign(layer.generate) for layer in layers)


def standalone_tools(trainer: Any) -> list[Any]:
    return list(trainer._standalone_tools)


def attention_name(config: Any) -> Any:
    return config._attn_implementation


def has_sdpa(kind: Any) -> bool:
    return bool(kind._supports_sdpa)


def with_attention(config: Any, name: str) -> Any:
    """A copy of `config` that names another attention function, and leaves its nested configurations alone."""
    changed = copy.copy(config)
    changed._attn_implementation_internal = name
    return changed


def naming_attention(config: Any, name: str) -> contextlib.AbstractContextManager[None]:
    """Within the block, `config` names another attention function, and so another way to make masks."""
    return patched(config, _attn_implementation_internal=name)


def hub_commit(config: Any) -> Any:
    return getattr(config, "_commit_hash", None)


def is_checkpointing(model: Any) -> Any:
    return getattr(model, f"is_{CHECKPOINTING}")


def head_tile(columns: int) -> contextlib.AbstractContextManager[None]:
    """Within the block, TRL's fused head computes the logits of this many words of the vocabulary at a time."""
    return patched(utils, _CHUNKED_LOGPROB_CHUNK_SIZE=columns)


def cpu_head() -> contextlib.AbstractContextManager[None]:
    """Within the block, TRL's fused head leaves a plain, frozen float32 head to `frozen_head`."""
    theirs = getattr(utils, "_ChunkedLogProbFunction", None)
    if theirs is None or tuple(inspect.signature(theirs.forward).parameters)[1:] != _HEAD_TAKES:
        return contextlib.nullcontext()

    def apply(hidden: Any, *rest: Any) -> Any:
        weight, bias, targets, temperature, _, cap, scale, outputs, supports, scored = rest
        is_plain = all(part is None for part in (bias, cap, supports, scored)) and {*outputs} <= {
            "log_probs",
            "entropy",
        }
        if not is_plain or weight.requires_grad or {hidden.dtype, weight.dtype} != {torch.float32} or not weight.is_cpu:
            return theirs.apply(hidden, *rest)
        logps, entropies = frozen_head(
            hidden, weight, targets, scale / temperature, lambda x: theirs.apply(x, *rest)[1]
        )
        return logps, entropies if "entropy" in outputs else None, None, None, None, None

    return patched(utils, _ChunkedLogProbFunction=SimpleNamespace(apply=apply))


@contextlib.contextmanager
def patched(owner: Any, **values: Any) -> Iterator[None]:
    """Set attributes of `owner` for the length of the block."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(before)
