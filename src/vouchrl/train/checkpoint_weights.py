"""Loading weights and an optimiser from a checkpoint, where transformers' own loader is not enough."""

import contextlib
import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from peft import get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file

from vouchrl.core.errors import InputError


def load_converted(model: Any, checkpoint: Path) -> bool:
    """Load weights that were saved under other names, as experts' are, and which the trainer's loader would skip."""
    names = set()
    for file in checkpoint.glob("model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            names.update(tensors.keys())
    if names <= model.state_dict().keys():
        return False
    loaded = type(model).from_pretrained(checkpoint, config=copy.deepcopy(model.config), dtype=model.dtype)
    model.load_state_dict(loaded.state_dict())
    return True


@contextlib.contextmanager
def keeping_types(model: Any) -> Iterator[None]:
    """PEFT replaces a 16-bit adapter's weights with float32 ones when it loads it. This puts the values back."""
    kept = [(module, dict(module.named_parameters(recurse=False))) for module in model.modules()]
    kinds = {weight: weight.dtype for weight in model.parameters()}
    yield
    for module, weights in kept:
        for name, weight in weights.items():
            if (loaded := getattr(module, name)).dtype != kinds[weight]:
                weight.data = loaded.data.to(kinds[weight])
                setattr(module, name, weight)


def match_adapter(model: Any, folder: Path, name: str = "default") -> None:
    """Give an adapter the values and the types that it has in `folder`. PEFT's own loader widens them to float32."""
    saved, weights = load_peft_weights(str(folder), "cpu"), model.state_dict(keep_vars=True)
    own = get_peft_model_state_dict(model, weights, name, save_embedding_layers=False)
    for key in own.keys() & saved.keys():
        if saved[key].is_floating_point():
            own[key].data = own[key].data.to(saved[key].dtype)
    set_peft_model_state_dict(model, saved, name)


def load_default_adapter(model: Any, checkpoint: Path) -> None:
    """transformers 5.22 skips this adapter in a checkpoint that has others too, such as TRL's `ref`."""
    if (file := checkpoint / "adapter_model.safetensors").is_file():
        set_peft_model_state_dict(model, load_file(file))


def add_settings(model: Any, tokenizer: Any, checkpoint: Path) -> None:
    """FSDP saves its shards alone. An export needs the configuration and the tokenizer too."""
    config = getattr(model, "active_peft_config", model.config)
    if not any((checkpoint / name).exists() for name in ("config.json", "adapter_config.json")):
        for part in (config, tokenizer, *[model.generation_config] * (config is model.config)):
            part.save_pretrained(str(checkpoint))


def require_same_model(model: Any, checkpoint: Path) -> None:
    """Refuse a stock checkpoint of another model. The trainer's loader would skip what does not fit, and go on."""
    is_adapter = hasattr(model, "peft_config")
    config, kind = ("adapter_config.json", "an adapter") if is_adapter else ("config.json", "a whole model")
    if not (checkpoint / config).is_file():
        raise InputError(f"{checkpoint} has no {config}, and this run trains {kind}")
    saved: dict[str, list[int]] = {}
    for file in checkpoint.glob("adapter_model.safetensors" if is_adapter else "model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            saved |= {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
    own = get_peft_model_state_dict(model) if is_adapter else model.state_dict()
    differing = [name for name in saved.keys() & own.keys() if saved[name] != list(own[name].shape)]
    settings = json.loads((checkpoint / config).read_bytes())
    if is_adapter:
        differing += saved.keys() ^ own.keys() if saved else []
    else:  # tied and converted weights are saved under other names, so the names cannot be compared
        differing += [
            n for n in ("model_type", "num_hidden_layers") if n in settings and settings[n] != getattr(model.config, n)
        ]
    if differing:
        raise InputError(f"{checkpoint} is of another model than this run's: {min(differing)} does not fit")


@contextlib.contextmanager
def keeping_settings(optimizer: Any) -> Iterator[None]:
    """Loading an optimiser's state replaces its rate and other settings too. These stay the ones in the plan."""
    settings = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    yield
    for group, own in zip(optimizer.param_groups, settings, strict=True):
        group.update(own)


@contextlib.contextmanager
def adopting(optimizer: Any, scheduler: Any, step: int) -> Iterator[None]:
    """Wrap the loading of a stock checkpoint's optimiser and schedule, so that both keep this run's settings."""
    schedule = getattr(scheduler, "scheduler", scheduler)
    rates = getattr(schedule, "base_lrs", None)
    with keeping_settings(optimizer):
        yield
    if hasattr(schedule, "lr_lambdas"):
        schedule.base_lrs, schedule.last_epoch = rates, step


def follow_schedule(optimizer: Any, scheduler: Any) -> None:
    """Set the rate from the schedule. The saved rate belongs to the run's old length, at whose end it may be 0."""
    if hasattr(schedule := getattr(scheduler, "scheduler", scheduler), "lr_lambdas"):
        for group, base, factor in zip(optimizer.param_groups, schedule.base_lrs, schedule.lr_lambdas, strict=True):
            group["lr"] = base * factor(schedule.last_epoch)
