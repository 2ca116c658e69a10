"""What a trainer's run is bound to, and what is only recorded of it."""

import dataclasses
import functools
import hashlib
import json
import logging
import platform
import subprocess
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor, nn

import vouchrl
from vouchrl.core.secrets import blanked
from vouchrl.evidence.canonical import digest, plain
from vouchrl.evidence.files import file_digest
from vouchrl.grading.bindings import is_state
from vouchrl.runs.events import last_event
from vouchrl.runs.layout import PLAN_FORMAT
from vouchrl.runs.plans import Plan, read_plan, split_name
from vouchrl.train.models import bare, dropout_is_on, is_full_precision, is_sharded, local_shard

# Settings of place, logging and speed. Every other one is bound, so that one which TRL adds later is bound too.
_FREE_PREFIXES = (
    "activation_checkpointing", "dataloader_", "ddp_", "do_", "eval_", "gradient_checkpointing", "hub_", "log_",
    "logging_", "save_", "trackio_", "vllm_server_",
)  # fmt: skip
_FREE = {
    "batch_eval_metrics", "bf16_full_eval", "debug", "disable_tqdm", "enable_jit_checkpoint", "fp16_full_eval",
    "greater_is_better", "ignore_data_skip", "include_for_metrics", "include_num_input_tokens_seen",
    "load_best_model_at_end", "local_rank", "metric_for_best_model", "model_init_kwargs", "num_completions_to_print",
    "num_generations_eval", "output_dir", "pad_to_multiple_of", "per_device_eval_batch_size", "prediction_loss_only",
    "project", "push_to_hub", "report_to", "restore_callback_states_from_checkpoint", "resume_from_checkpoint",
    "run_name", "skip_memory_metrics", "torch_empty_cache_steps", "trust_remote_code", "use_cache", "use_cpu",
    "vllm_gpu_memory_utilization", "vllm_group_port",
}  # fmt: skip
# Where a model came from, and what saving or training it writes into its configuration.
_FREE_OF_CONFIG = {
    "_name_or_path", "architectures", "bos_token_id", "dtype", "eos_token_id", "pad_token_id", "transformers_version",
    "use_cache",
}  # fmt: skip
_FREE_OF_GENERATION = {*_FREE_OF_CONFIG, "_from_model_config", "cache_implementation", "disable_compile"}
_FREE_OF_ADAPTER = {"auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"}
_PACKAGES = ("accelerate", "datasets", "peft", "tokenizers", "torch", "transformers", "trl")
_MODEL_SUFFIXES = {".bin", ".jinja", ".json", ".model", ".py", ".safetensors", ".txt"}

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Tasks:
    """What a run is trained on and graded by."""

    bound: dict[str, Any]
    recorded: dict[str, Any]
    inputs: dict[str, bytes]
    """Files for the run's `inputs` folder."""
    env: dict[str, Any]
    """The plan's `env`, with all that is needed to grade again."""
    state: dict[str, frozenset[str]] = dataclasses.field(default_factory=dict)
    """For each of a script's graders, the names that it declares to be its state."""
    earlier: dict[str, set[str | None]] = dataclasses.field(default_factory=dict)
    """For a bound name, what it was before training changed it in this process."""
    format_1: dict[str, str | None] = dataclasses.field(default_factory=dict)
    """The graders' digests as a plan of format 1 has them, or None for one that cannot be compared."""
    unbound_in_format_1: list[str] = dataclasses.field(default_factory=list)

    def warn_of_unbound(self, run: Path) -> None:
        """On resuming, name the graders' values that may differ from those of an unbroken run."""
        if self.unbound_in_format_1 and read_plan(run)["format"] == 1:
            names = ", ".join(self.unbound_in_format_1)
            log.warning("the release that began this run did not bind %s, so a change to that goes unnoticed", names)
        noted = last_event(run, "grader_state").get("names", [])
        fresh = [name for name in noted if name in self.bound and not self.earlier.get(name)]
        if fresh:
            log.warning(
                "training changed %s, which no checkpoint holds; it starts again as at launch", ", ".join(fresh)
            )

    def in_terms_of(self, old: Plan, bound: dict[str, Any]) -> dict[str, Any]:
        """This launch's `bound`, to be compared with that of the run which it is to resume."""
        then = old["bound"]
        if old["format"] == 1:
            whole = {name: value for name, value in bound.items() if not split_name(name)[1]}
            return whole | {name: value or then.get(name) for name, value in self.format_1.items()}

        def may_differ(name: str) -> bool:
            grader, value = split_name(name)
            return is_state(value, self.state.get(grader, ())) or any(
                then.get(name) == one for one in self.earlier.get(name, ())
            )

        return bound | {name: then.get(name) for name in {**then, **bound} if may_differ(name)}


def tensors_digest(tensors: Iterable[tuple[str, Tensor]]) -> str:
    """A digest of names, types, shapes and bytes."""
    hasher = hashlib.sha256()
    for name, tensor in sorted(tensors, key=lambda pair: pair[0]):
        hasher.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        if not tensor.is_meta:
            hasher.update(local_shard(tensor).detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def trained_digest(model: nn.Module) -> str:
    return tensors_digest(pair for pair in model.named_parameters() if pair[1].requires_grad)


def frozen_digest(model: nn.Module) -> str:
    """Of the weights that no checkpoint of an adapter holds. TRL's `ref` adapter is in each of them."""
    return tensors_digest((n, p) for n, p in model.named_parameters() if not p.requires_grad and ".ref." not in n)


def model_files(source: str, revision: str | None = None) -> dict[str, str]:
    """The digests of a model's files in its folder or the Hub's cache."""
    folder = Path(source)
    if not source or not folder.is_dir():
        try:
            cached = try_to_load_from_cache(source, "config.json", revision=revision)
        except ValueError:
            cached = None
        if not isinstance(cached, str):
            return {}
        folder = Path(cached).parent
    return {p.name: file_digest(p) for p in sorted(folder.iterdir()) if p.is_file() and p.suffix in _MODEL_SUFFIXES}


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


def describe(trainer: Any, tasks: Tasks, weights: str) -> Plan:
    """The plan of a trainer that has not started, whose trained weights have the digest `weights`."""
    model, args = trainer.model, trainer.args
    settings = blanked(plain(args.to_dict()))
    free = {name for name in settings if name in _FREE or name.startswith(_FREE_PREFIXES)}
    config = getattr(model, "active_peft_config", None)
    adapter = config and plain(config.to_dict())
    # An adapter that adds nothing yet has random first factors, which a script need not have seeded.
    seconds = [weight for name, weight in model.named_parameters() if "lora_B" in name]
    is_blank_adapter = bool(seconds) and not any(weight.any() for weight in seconds)
    source = bare(model).config.name_or_path
    revision = getattr(bare(model).config, "_commit_hash", None) or (args.model_init_kwargs or {}).get("revision")
    files = model_files(source, revision)
    bound = {
        "world_size": args.world_size,
        **{f"grpo.{name}": value for name, value in settings.items() if name not in free},
        **{f"lora.{name}": value for name, value in (adapter or {}).items() if name not in _FREE_OF_ADAPTER},
        "model.config": digest({k: v for k, v in plain(model.config.to_dict()).items() if k not in _FREE_OF_CONFIG}),
        "model.frozen": frozen_digest(model),
        # Under ZeRO-3 this process holds no whole weight to take a digest of.
        **({"model.files": files} if is_sharded(args) else {}),
        "model.start": None if is_blank_adapter else weights,
        "model.reference": trainer.ref_model and tensors_digest(trainer.ref_model.named_parameters()),
        "model.tokenizer": _tokenizer_digest(trainer._tokenizer),
        "model.stop_tokens": list(trainer.eos_token_ids),
        "model.generation": {k: v for k, v in trainer._generation_settings().items() if k not in _FREE_OF_GENERATION},
        "optimizer": _given_optimizer(trainer),
        **tasks.bound,
    }
    recorded = {
        **{f"grpo.{name}": settings[name] for name in sorted(free)},
        **software(),
        "host": platform.node(),
        "device": args.device.type,
        "threads": torch.get_num_threads(),
        "model.source": source,
        **tasks.recorded,
    }
    facts = {
        "source": source,
        "revision": revision,
        "type": model.config.model_type,
        "files": files,
        "dtype": str(bare(model).dtype).removeprefix("torch."),
        "attention": model.config._attn_implementation,
        "has_ref_adapter": "ref" in getattr(model, "peft_config", {}),
        "not_trained": [] if adapter else [name for name, p in model.named_parameters() if not p.requires_grad],
        "start_sha256": weights,
        "full_precision": is_full_precision(model, args),
    }
    return {
        "format": PLAN_FORMAT,
        "model": facts,
        "env": tasks.env,
        "lora": adapter,
        "grpo": settings,
        "fast_paths": trainer.obstacles.as_json(),
        "own_advantages": _overrides(trainer, "_generate_and_score_completions"),
        "own_rewards": _overrides(trainer, "_calculate_rewards"),
        "own_sampler": trainer._sampled_by_us(),
        "against_replay": _against_replay(trainer),
        "bound": plain(bound),
        "recorded": plain(recorded),
    }


def _tokenizer_digest(tokenizer: Any) -> str:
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


def _overrides(trainer: Any, *methods: str) -> bool:
    """Whether code outside vouchrl and its dependencies has replaced one of `methods`."""
    homes = [getattr(getattr(trainer, method), "__module__", None) or "" for method in methods]
    return any(home.partition(".")[0] not in ("vouchrl", "trl", "transformers") for home in homes)


def _against_replay(trainer: Any) -> str | None:
    """Why the ledger would not be enough to compute this run's updates again."""
    args = trainer.args
    reasons = {
        "dropout was on, and its draws are not in the ledger": dropout_is_on(trainer.model) or args.neftune_noise_alpha,
        "the script gave its own optimiser or schedule": _given_optimizer(trainer),
        "a subclass changed the loss or the optimiser": _overrides(
            trainer, "_compute_loss", "compute_loss", "create_optimizer", "create_scheduler"
        ),
        "images are not in the ledger": trainer._is_vlm,
        "the loss corrected for vLLM's sampler": args.use_vllm and args.vllm_importance_sampling_correction,
        "float16's loss scaling is not in the ledger": args.fp16,
        "the weights were quantised or sharded": getattr(trainer.model, "is_quantized", False) or is_sharded(args),
        "the entropy quantile was taken across ranks": args.world_size > 1 and args.top_entropy_quantile < 1,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
