"""Writing a trainer's plan: what its run is bound to, and what is only recorded."""

import functools
import json
import platform
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import ProcessorMixin

import vouchrl
from vouchrl.core.secrets import blanked
from vouchrl.evidence.canonical import digest, plain
from vouchrl.evidence.files import file_digest
from vouchrl.runs.layout import PLAN_FORMAT
from vouchrl.runs.plan_agreement import sampling_overrides
from vouchrl.runs.plans import FREE_OF_ADAPTER, ModelFacts, Plan
from vouchrl.runs.task_binding import TaskBinding
from vouchrl.train.digests import frozen_digest, model_files, tensors_digest
from vouchrl.train.models import bare, dropout_is_on, is_full_precision, is_sharded
from vouchrl.train.quantised import quantisation_of
from vouchrl.train.trl import config_fields, internals

# Where a model came from, and what saving or training it writes into its configuration.
_FREE_OF_CONFIG = {
    *internals.CONFIG_ORIGIN, "architectures", "bos_token_id", "dtype", "eos_token_id", "pad_token_id",
    "transformers_version", "use_cache",
}  # fmt: skip
FREE_OF_GENERATION = {*_FREE_OF_CONFIG, "cache_implementation", "disable_compile"}
_PACKAGES = ("accelerate", "datasets", "peft", "tokenizers", "torch", "transformers", "trl")


@functools.cache
def software() -> dict[str, Any]:
    """Package versions and our own source, with its commit only if the files are that commit's."""
    package = Path(vouchrl.__file__).parent
    files = [path for path in sorted(package.rglob("*")) if path.is_file() and "__pycache__" not in path.parts]

    def git(*arguments: str) -> str | None:
        try:
            done = subprocess.run(["git", "-C", package, *arguments], capture_output=True, text=True, timeout=30)
        except (OSError, subprocess.TimeoutExpired):
            return None
        return None if done.returncode else done.stdout.strip()

    names = [path.relative_to(package).as_posix() for path in files]
    is_clean = sorted((git("ls-files") or "").splitlines()) == sorted(names) and git("diff", "HEAD", "--", ".") == ""
    return {
        "vouchrl.version": vouchrl.__version__,
        "vouchrl.source": digest(dict(zip(names, map(file_digest, files), strict=True))),
        "commit": git("rev-parse", "HEAD") if is_clean else None,
        "package.python": platform.python_version(),
        **{f"package.{name}": version(name) for name in _PACKAGES},
    }


def describe(trainer: Any, tasks: TaskBinding, weights: str) -> Plan:
    """The plan of a trainer that has not started, whose trained weights have the digest `weights`."""
    model, args = trainer.model, trainer.args
    settings = blanked(plain(args.to_dict())) | {"temperature": trainer.loss_temperature}
    overrides = internals.overrides(trainer)
    overrides |= {job: [*overrides.get(job, []), *tasks.changed_by] for job in ("tasks", "text")}
    free = {name for name in settings if config_fields.is_free(name)}
    config = getattr(model, "active_peft_config", None)
    adapter = config and plain(config.to_dict())
    # An adapter that adds nothing yet has random first factors, which a script need not have seeded.
    seconds = [weight for name, weight in model.named_parameters() if "lora_B" in name]
    is_blank_adapter = bool(seconds) and not any(weight.any() for weight in seconds)
    source = bare(model).config.name_or_path
    revision = internals.hub_commit(bare(model).config) or (args.model_init_kwargs or {}).get("revision")
    files = model_files(source, revision)
    bound = {
        "world_size": args.world_size,
        **{f"grpo.{name}": value for name, value in settings.items() if name not in free},
        **{f"lora.{name}": value for name, value in (adapter or {}).items() if name not in FREE_OF_ADAPTER},
        "model.config": digest(config_settings(model.config)),
        "model.frozen": frozen_digest(model),
        # Under ZeRO-3 this process holds no whole weight to take a digest of.
        **({"model.files": files} if is_sharded(args) else {}),
        "model.start": None if is_blank_adapter else weights,
        "model.reference": trainer.ref_model and tensors_digest(trainer.ref_model.named_parameters()),
        "model.tokenizer": tokenizer_digest(getattr(trainer.processing_class, "tokenizer", trainer.processing_class)),
        "model.stop_tokens": list(trainer.eos_token_ids),
        "model.generation": sampling_settings(trainer),
        "optimizer": _given_optimizer(trainer),
        **{f"fast_paths.{name}": False for name in trainer.path_choice.off},
        **tasks.bound,
    }
    recorded = {
        **{f"grpo.{name}": settings[name] for name in sorted(free)},
        **software(),
        "host": platform.node(),
        "device": args.device.type,
        "threads": torch.get_num_threads(),
        "model.source": source,
        **({"package.vllm": trainer.engine.version} if trainer.engine else {}),
        **({"package.bitsandbytes": version("bitsandbytes")} if quantisation_of(model) else {}),
        **tasks.recorded,
    }
    facts: ModelFacts = {
        "source": source,
        "adapter": trainer.adapter_source,
        "revision": revision,
        "type": type(model.config).model_type,
        "files": files,
        "dtype": str(bare(model).dtype).removeprefix("torch."),
        "attention": internals.attention_name(model.config),
        "has_ref_adapter": "ref" in getattr(model, "peft_config", {}),
        "not_trained": [] if adapter else [name for name, p in model.named_parameters() if not p.requires_grad],
        "padding_token": getattr(bare(model).get_input_embeddings(), "padding_idx", None),
        "start_sha256": weights,
        "full_precision": is_full_precision(model, args),
    }
    if quantisation := quantisation_of(model):
        facts["quantisation"] = quantisation
    plan: Plan = {
        "format": PLAN_FORMAT,
        "model": facts,
        "env": tasks.env,
        "lora": adapter,
        "grpo": settings,
        "fast_paths": trainer.fast_paths.as_json(),
        "own_advantages": "advantages" in overrides,
        "own_rewards": "rewards" in overrides,
        "own_sampler": trainer.uses_own_sampler,
        "against_replay": _against_replay(trainer),
        "bound": plain(bound),
        "recorded": plain(recorded),
    }
    overrides["sampling"] = sorted(sampling_overrides(plan))
    return plan | {"overrides": {job: names for job, names in overrides.items() if names}}


def config_settings(config: Any) -> dict[str, Any]:
    """The part of a model's configuration that decides what it computes."""
    return {name: value for name, value in plain(config.to_dict()).items() if name not in _FREE_OF_CONFIG}


def sampling_settings(trainer: Any) -> dict[str, Any]:
    """The generation settings that a run is bound to at launch, and that a callback may change later."""
    return {name: value for name, value in trainer.merged_generation_config().items() if name not in FREE_OF_GENERATION}


def bound_defaults(trainer: Any) -> dict[str, list[Any]]:
    """The defaults of TRL's and PEFT's settings, by their names in the plan's `bound`."""
    configs = {"grpo": trainer.args, "lora": getattr(trainer.model, "active_peft_config", None)}
    tables = {table: config_fields.defaults(config) for table, config in configs.items() if config}
    return {f"{table}.{name}": values for table, own in tables.items() for name, values in own.items()}


def tokenizer_digest(tokenizer: Any) -> str:
    if hasattr(tokenizer, "backend_tokenizer"):
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    else:
        rules = tokenizer.get_vocab()
    return digest([rules, tokenizer.chat_template])


def _given_optimizer(trainer: Any) -> Any:
    """What the script passed as `optimizers`, if anything."""
    if trainer.optimizer is None and trainer.lr_scheduler is None:
        return None
    groups = [{**group, "params": len(group["params"])} for group in getattr(trainer.optimizer, "param_groups", [])]
    return [type(trainer.optimizer).__name__, type(trainer.lr_scheduler).__name__, groups]


def _against_replay(trainer: Any) -> str | None:
    """Why the ledger would not be enough to compute this run's updates again."""
    args = trainer.args
    is_other_quantisation = getattr(trainer.model, "is_quantized", False) and not quantisation_of(trainer.model)
    reasons = {
        "dropout was on, and its draws are not in the ledger": dropout_is_on(trainer.model) or args.neftune_noise_alpha,
        "the script gave its own optimiser or schedule": _given_optimizer(trainer),
        "a subclass changed the loss or the optimiser": "updates" in internals.overrides(trainer),
        "images are not in the ledger": isinstance(trainer.processing_class, ProcessorMixin),
        "float16's loss scaling is not in the ledger": args.fp16,
        "the weights were quantised or sharded": is_other_quantisation or is_sharded(args),
        "the entropy quantile was taken across ranks": args.world_size > 1 and args.top_entropy_quantile < 1,
    }
    return next((reason for reason, holds in reasons.items() if holds), None) or unknown_to_replay(vars(args))


def unknown_to_replay(settings: dict[str, Any]) -> str | None:
    unknown = config_fields.unknown_settings(settings)
    return f"the run sets {unknown[0]}, a setting of TRL that is newer than this vouchrl" if unknown else None
