"""Questions about a loaded model."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def bare(model: Any) -> Any:
    """The transformers model inside a PEFT model, adapters and all."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn dropout off for the block, and then leave each layer in the mode that it was in."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        vars(module)["training"] = False
    try:
        yield
    finally:
        for module in training:
            vars(module)["training"] = True


def plain_logits(model: Any, context: list[int], tokens: list[int]) -> Tensor:
    """The float32 logits for each of `tokens` after `context`, from one pass over that sequence alone."""
    own = bare(model)
    ids = torch.tensor([context + tokens[:-1]]).to(own.get_input_embeddings().weight.device)
    keep = (
        {"logits_to_keep": len(tokens)} if "logits_to_keep" in inspect.signature(type(own).forward).parameters else {}
    )
    logits: Tensor = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **keep).logits
    return logits[0, -len(tokens) :].float()


def context_of(config: Any) -> int:
    """The most tokens that the model takes. One without positions has no limit, and gets a large one."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**20


def generation_settings(*configs: Any) -> dict[str, Any]:
    """What `generate` would use: each `GenerationConfig` fills in only what the later ones leave unset."""
    given = [config.to_diff_dict() for config in configs if config is not None]
    return {name: value for settings in given for name, value in settings.items() if value is not None}


def dropout_is_on(model: nn.Module) -> bool:
    """Whether two passes in training mode can differ. Some layers keep a rate as a number, and not as a module."""
    for module in model.modules():
        if isinstance(module, nn.Dropout) and module.p > 0:
            return True
        for name, value in vars(module).items():
            if isinstance(value, float) and value > 0 and ("dropout" in name or "jitter" in name):
                return True
    return False


def is_full_precision(model: Any, args: Any) -> bool:
    """Whether two ways to compute a log-probability should agree to float32's rounding."""
    if args.bf16 or args.fp16 or hasattr(model.config, "num_experts_per_tok"):
        return False
    if args.device.type != "cpu" and (args.tf32 or torch.backends.cuda.matmul.fp32_precision == "tf32"):
        return False
    return all(parameter.dtype in (torch.float32, torch.float64) for parameter in model.parameters())


def is_finite(model: nn.Module) -> bool:
    """Whether all the trained weights that this process holds are finite."""
    return all(local_shard(weight).isfinite().all() for weight in model.parameters() if weight.requires_grad)


def local_shard(weight: Any) -> Any:
    """What this process holds of a weight: all of it, unless ZeRO-3 or FSDP has shared it out."""
    weight = getattr(weight, "ds_tensor", weight)
    return weight.to_local() if hasattr(weight, "to_local") else weight


def is_sharded(args: Any) -> bool:
    launched = args.distributed_state is not None and args.distributed_state.distributed_type in ("DEEPSPEED", "FSDP")
    flags = (os.environ.get(f"ACCELERATE_USE_{name}", "").lower() for name in ("DEEPSPEED", "FSDP"))
    return bool(launched or "true" in flags or args.fsdp or args.deepspeed or args.parallelism_config)
