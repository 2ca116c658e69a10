"""The state that TRL leaves out of a checkpoint, without which a resumed run goes another way."""

import contextlib
import copy
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict
from safetensors import safe_open

from vouchrl.core.curriculum import Curriculum
from vouchrl.core.episode import Episode
from vouchrl.core.errors import InputError, require_format
from vouchrl.evidence.canonical import plain
from vouchrl.runs.layout import grpo_state_name
from vouchrl.train.batches import Batch
from vouchrl.train.checks import Checks
from vouchrl.train.models import is_sharded, local_shard

_FORMAT = 1
_REFERENCE = "reference.pt"


def _state_file(checkpoint: Path, rank: int) -> Path:
    return checkpoint / grpo_state_name(rank)


def save_state(trainer: Any, checkpoint: Path) -> None:
    def stored(batch: Batch) -> Batch:
        episodes = [{**vars(episode), "prompt": plain(episode.prompt), "messages": plain(episode.messages),
                     "columns": None} for episode in batch["episodes"]]  # fmt: skip
        return {**batch, "episodes": json.dumps(episodes)}

    is_inside_batch = trainer._step % (trainer.args.steps_per_generation * trainer.num_iterations) != 0
    state = {
        "format": _FORMAT,
        "micro_step": trainer._step,
        "curriculum": trainer.curriculum and dataclasses.asdict(trainer.curriculum),
        "epoch_start": trainer._epoch_start,
        "buffered": [stored(batch) for batch in trainer._buffered_inputs] if is_inside_batch else [],
        "evaluation_batches": trainer._evaluation_batches,
        "checks": dataclasses.asdict(trainer.checks),
    }
    if trainer.args.sync_ref_model and is_sharded(trainer.args):
        state["reference"] = [local_shard(weight).detach().cpu() for weight in trainer.ref_model.parameters()]
    checkpoint.mkdir(parents=True, exist_ok=True)
    torch.save(state, _state_file(checkpoint, trainer.accelerator.process_index))
    if trainer.args.sync_ref_model and "reference" not in state and trainer.accelerator.is_main_process:
        torch.save(trainer.ref_model.state_dict(), checkpoint / _REFERENCE)


def read_state(checkpoint: Path, rank: int, device: torch.device) -> dict[str, Any]:
    place = "cpu" if device.type == "cpu" else device  # torch cannot restore to "cpu:0"
    state: dict[str, Any] = torch.load(_state_file(checkpoint, rank), map_location=place, weights_only=True)
    require_format(_state_file(checkpoint, rank), state["format"], _FORMAT)
    for batch in state["buffered"]:
        batch["episodes"] = [Episode(**fields) for fields in json.loads(batch["episodes"])]
    return state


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


def load_reference(trainer: Any, checkpoint: Path) -> None:
    if trainer.args.sync_ref_model:
        trainer.ref_model.load_state_dict(torch.load(checkpoint / _REFERENCE, map_location="cpu", weights_only=True))


def load_state(trainer: Any, checkpoint: Path) -> None:
    state = read_state(checkpoint, trainer.accelerator.process_index, trainer.args.device)
    # An empty buffer and not None, at which TRL would work out the micro-step itself, wrongly after a short last step.
    trainer._step, trainer._buffered_inputs = state["micro_step"], state["buffered"]
    trainer.episodes = [episode for batch in state["buffered"] for episode in batch["episodes"]]
    trainer._evaluation_batches, trainer.checks = state["evaluation_batches"], Checks(**state["checks"])
    trainer._epoch_start = state["epoch_start"]
    trainer.curriculum = state["curriculum"] and Curriculum(**state["curriculum"])
    if "reference" in state:
        with torch.no_grad():
            for weight, saved in zip(trainer.ref_model.parameters(), state["reference"], strict=True):
                local_shard(weight).copy_(saved)
    else:
        load_reference(trainer, checkpoint)
    _follow_schedule(trainer)


@contextlib.contextmanager
def keeping_settings(optimizer: Any) -> Iterator[None]:
    """Loading an optimiser's state replaces its rate and other settings too. These stay the ones in the plan."""
    settings = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    yield
    for group, own in zip(optimizer.param_groups, settings, strict=True):
        group.update(own)


@contextlib.contextmanager
def adopting(trainer: Any) -> Iterator[None]:
    """Round the loading of a stock checkpoint's optimiser. It has none of our state, which follows from its step."""
    schedule, state = _schedule(trainer), trainer.state
    rates = getattr(schedule, "base_lrs", None)
    with keeping_settings(trainer.optimizer):
        yield
    if hasattr(schedule, "lr_lambdas"):
        schedule.base_lrs, schedule.last_epoch = rates, state.global_step
    _follow_schedule(trainer)
    trainer._step, trainer._buffered_inputs = state.global_step * trainer.args.gradient_accumulation_steps, None
    trainer._epoch_start = (0, 0)
    state.best_metric = state.best_global_step = state.best_model_checkpoint = None  # it is not this run's to load


def _schedule(trainer: Any) -> Any:
    return getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)


def _follow_schedule(trainer: Any) -> None:
    """The saved rate is that of the run's old length, at whose end it may have been 0."""
    if hasattr(schedule := _schedule(trainer), "lr_lambdas"):
        for group, base, factor in zip(
            trainer.optimizer.param_groups, schedule.base_lrs, schedule.lr_lambdas, strict=True
        ):
            group["lr"] = base * factor(schedule.last_epoch)


def skip_epochs(sampler: Any, epochs: int) -> None:
    """Draw the orders of the epochs that are past. TRL's sampler would otherwise repeat the first one's."""
    for _ in range(epochs if getattr(sampler, "shuffle", False) else 0):
        torch.randperm(sampler.num_samples, generator=sampler.generator)
