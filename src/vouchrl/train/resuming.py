"""The state that TRL leaves out of a checkpoint, without which a resumed run goes another way."""

import copy
import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from vouchrl.core.curriculum import Curriculum
from vouchrl.core.episode import Episode
from vouchrl.core.errors import require_format
from vouchrl.evidence.canonical import plain
from vouchrl.train.batches import Batch
from vouchrl.train.checks import Checks
from vouchrl.train.models import is_sharded, local_shard

_FORMAT = 1
_REFERENCE = "reference.pt"


def _state_file(checkpoint: Path, rank: int) -> Path:
    return checkpoint / f"grpo_state_{rank}.pt"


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
    schedule = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    if hasattr(schedule, "lr_lambdas"):  # the saved rate is that of the run's old length, which may have been 0
        for group, base, factor in zip(
            trainer.optimizer.param_groups, schedule.base_lrs, schedule.lr_lambdas, strict=True
        ):
            group["lr"] = base * factor(schedule.last_epoch)


def skip_epochs(sampler: Any, epochs: int) -> None:
    """Draw the orders of the epochs that are past. TRL's sampler would otherwise repeat the first one's."""
    for _ in range(epochs if getattr(sampler, "shuffle", False) else 0):
        torch.randperm(sampler.num_samples, generator=sampler.generator)
