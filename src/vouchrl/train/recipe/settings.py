"""A recipe's `[grpo]` and `[lora]` tables as TRL's and PEFT's own configurations, checked before anything is spent."""

import dataclasses
import logging
import math
import os
import typing
from typing import Any

import torch
from peft import LoraConfig
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from transformers.utils import is_torch_bf16_gpu_available
from trl import GRPOConfig

from vouchrl.core.errors import InputError, nearest, one_line
from vouchrl.core.extras import require_extra
from vouchrl.train.compat import why_no_correction
from vouchrl.train.recipe.schema import Recipe
from vouchrl.train.trl.config_fields import unknown_settings
from vouchrl.train.trl.internals import CHECKPOINTING

CHECKPOINT_INTERVAL = 64
SERVER_STEPS = 100
"""A server has no epochs, so a recipe for one runs this many steps unless it says otherwise."""

# TRL finds a wrong value of these only in the first step.
_CHOICES = {
    "loss_type": ("bnpo", "cispo", "dapo", "dr_grpo", "grpo", "luspo", "sapo", "vespo"),
    "importance_sampling_level": ("sequence", "token"),
    "multi_objective_aggregation": ("normalize_then_sum", "sum_then_normalize"),
    "scale_rewards": ("batch", "group", "none"),
}
_POSITIVE = (
    "eval_steps", "generation_batch_size", "gradient_accumulation_steps", "max_completion_length", "num_generations",
    "num_generations_eval", "num_iterations", "num_train_epochs", "per_device_train_batch_size",
    "repetition_penalty", "save_steps", "steps_per_generation", "temperature", "top_p",
)  # fmt: skip
_NOT_NEGATIVE = ("beta", "learning_rate", "min_p", "seed", "weight_decay")
_NOT_FOR_RECIPES = {"eval_accumulation_steps", "per_device_eval_batch_size"}
_MISANNOTATED = {"fsdp": bool | str | list[str]}
_AT_MOST = {"min_p": 1, "top_p": 1, "seed": 2**32 - 1}

log = logging.getLogger(__name__)


def grpo_config(recipe: Recipe, output_dir: str) -> Any:
    given = {key.replace("activation_checkpointing", CHECKPOINTING): value for key, value in recipe.grpo.items()}
    if isinstance(given.get("scale_rewards"), bool):
        given["scale_rewards"] = "group" if given["scale_rewards"] else "none"
    _check_table("grpo", given, GRPOConfig)
    _check_values(given)
    rewards = len(recipe.env.rewards)  # a server's are known only once it is open
    if "reward_weights" in given and len(given["reward_weights"]) != rewards and not recipe.env.has_server:
        raise InputError(f"grpo.reward_weights has {len(given['reward_weights'])} weights for {rewards} rewards")
    given |= _evaluation(given)
    values = {**_defaults(recipe), **given, "output_dir": output_dir, "remove_unused_columns": False}
    if values.get("save_strategy") in ("no", "best"):  # a run always ends with a checkpoint
        values |= {"save_strategy": "steps", "save_steps": 2**62}
    if recipe.revision is not None:
        values["model_init_kwargs"] = {**values.get("model_init_kwargs", {}), "revision": recipe.revision}
    args = _build("grpo", GRPOConfig, values)
    if unknown := unknown_settings({name: getattr(args, name) for name in given}):
        raise InputError(f"grpo.{unknown[0]} is newer than this vouchrl, whose recipes might ignore it; use a script")
    if args.use_vllm:
        require_extra("vllm")
    if why := why_no_correction(vars(args)):
        raise InputError(f"in a recipe, grpo.{why}; upgrade, or turn it off")
    if "RANK" in os.environ and (launched := os.environ.get("WORLD_SIZE", "1")) != str(args.world_size):
        raise InputError(
            f"{launched} ranks were launched, but accelerate joins {args.world_size}; without a GPU, keep grpo.use_cpu"
        )
    return args


def _evaluation(given: dict[str, Any]) -> dict[str, Any]:
    """A recipe scores its held-out tasks itself, so TRL's loop is told not to."""
    if given.get("eval_strategy", "steps") == "epoch":
        raise InputError("grpo.eval_strategy = 'epoch' does not apply to a recipe; set grpo.eval_steps")
    if given.get("load_best_model_at_end"):
        raise InputError("grpo.load_best_model_at_end does not apply to a recipe; each checkpoint is kept")
    if given.get("eval_strategy") == "steps" and "eval_steps" not in given:
        raise InputError("grpo.eval_strategy = 'steps' needs grpo.eval_steps")
    if (steps := given.get("eval_steps", 1)) > 1 and steps % 1:
        raise InputError(f"grpo.eval_steps = {steps}: must be a whole number, or a share of the run below 1")
    for name in sorted(given.keys() & _NOT_FOR_RECIPES):
        log.warning(
            "grpo.%s has no effect in a recipe, which scores held-out tasks in batches of training's size", name
        )
    is_off = given.get("eval_strategy") == "no"
    return {"eval_strategy": "no", "eval_on_start": False} | ({"eval_steps": None} if is_off else {})


def lora_config(recipe: Recipe) -> Any:
    if recipe.lora is None:
        return None
    _check_table("lora", recipe.lora, LoraConfig)
    rank = recipe.lora.get("r", 8)
    if rank < 1:
        raise InputError(f"lora.r = {rank}: must be above 0")
    defaults = {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "lora_alpha": 2 * rank}
    return _build("lora", LoraConfig, {**defaults, **recipe.lora})


def _defaults(recipe: Recipe) -> dict[str, Any]:
    """The defaults of a recipe that differ from TRL's."""
    given = recipe.grpo
    defaults: dict[str, Any] = {
        "disable_dropout": not (recipe.lora or {}).get("lora_dropout"),
        "disable_tqdm": True,
        "save_steps": CHECKPOINT_INTERVAL,
    }
    if given.get("use_cpu") or not torch.accelerator.is_available():
        # Most CPUs multiply bfloat16 many times slower than float32, and have memory to spare.
        defaults |= {"use_cpu": True, "bf16": False}
        if "gradient_checkpointing" not in given:
            defaults[CHECKPOINTING] = False
    elif not is_torch_bf16_gpu_available():
        defaults["bf16"] = False
    if recipe.lora is not None:
        defaults |= {"learning_rate": 1e-4, "lr_scheduler_type": "constant_with_warmup"}
    if recipe.env.data is None and given.get("max_steps", -1) < 0:
        defaults["max_steps"] = SERVER_STEPS
    if "per_device_train_batch_size" not in given and "generation_batch_size" not in given:
        defaults["per_device_train_batch_size"] = given.get("num_generations", 8)
    return defaults


def _check_table(table: str, given: dict[str, Any], config: type) -> None:
    kinds: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(config) if field.init}
    try:
        kinds |= {name: kind for name, kind in typing.get_type_hints(config).items() if name in kinds}
    except NameError:  # an annotation names a class that is imported only for type checkers
        kinds = {name: Any if isinstance(kind, str) else kind for name, kind in kinds.items()}
    kinds |= {name: kind for name, kind in _MISANNOTATED.items() if name in kinds}
    for key, value in given.items():
        if key not in kinds:
            raise InputError(f"unknown key '{table}.{key}'{nearest(key, kinds)}")
        if isinstance(value, float) and math.isnan(value):
            raise InputError(f"{table}.{key} is not a number")
        try:
            TypeAdapter(kinds[key]).validate_python(value, strict=not isinstance(value, dict | list))
        except PydanticUserError:
            continue  # a type that pydantic cannot check is left to its owner
        except ValidationError as error:
            wanted = error.errors()[0]["msg"].lower()
            raise InputError(f"{table}.{key} = {one_line(repr(value), 60)}: {wanted}") from error


def _check_values(given: dict[str, Any]) -> None:
    for key, value in given.items():
        if value is None:
            continue
        if key in _CHOICES and value not in _CHOICES[key]:
            names = _CHOICES[key]
            raise InputError(f"grpo.{key} = {value!r}: must be one of {', '.join(names)}{nearest(str(value), names)}")
        if (key in _POSITIVE and value <= 0) or (key == "max_steps" and value == 0):
            raise InputError(f"grpo.{key} = {value}: must be above 0")
        if key in _NOT_NEGATIVE and value < 0:
            raise InputError(f"grpo.{key} = {value}: must not be negative")
        if key in _AT_MOST and value > _AT_MOST[key]:
            raise InputError(f"grpo.{key} = {value}: must be at most {_AT_MOST[key]}")
    if isinstance(given.get("model_init_kwargs"), str):
        raise InputError("grpo.model_init_kwargs must be a table")


def _build(table: str, config: Any, values: dict[str, Any]) -> Any:
    try:
        return config(**values)
    except (ValueError, TypeError, ImportError, RuntimeError, OSError) as error:
        raise InputError(f"[{table}] {one_line(error)}") from error
