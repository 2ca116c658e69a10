"""A trainer that takes no steps by itself, with which replay computes a run's gradients again."""

import contextlib
import copy
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import AutoTokenizer

from vouchrl.runs import layout
from vouchrl.runs.plans import Plan
from vouchrl.train import run_weights
from vouchrl.train.checkpoint_weights import match_adapter
from vouchrl.train.digests import tensors_digest
from vouchrl.train.loss.batch import Batch
from vouchrl.train.trl.config_fields import REPLAYED
from vouchrl.train.trl.internals import CHECKPOINTING, head_tile, is_checkpointing
from vouchrl.train.trl.trainer import GRPOTrainer

CONTROLLER = ("entropy_coef", "_last_world_entropy")
"""The fields that TRL's loss carries from step to step."""

_STOCK_TILE = 1024
_OF_VLLM = re.compile(r"use_vllm$|vllm_importance_sampling_")


def replay_trainer(run: Path, plan: Plan, base: str | None, scratch: str) -> Any:
    """Our trainer, with the run's starting weights and a new optimiser."""
    settings, start, ranks = plan["grpo"], run / layout.START, plan["bound"]["world_size"]
    args = trl.GRPOConfig(
        scratch,
        use_cpu=not torch.accelerator.is_available(),
        report_to="none",
        # The mean over ranks is the same sum as that many times more micro-batches.
        **{name: settings[name] * ranks for name in ("gradient_accumulation_steps", "steps_per_generation")},
        **{name: settings[name] for name in REPLAYED} | {CHECKPOINTING: settings["gradient_checkpointing"]},
    )
    is_new_adapter = plan["lora"] is not None and not plan["model"]["has_ref_adapter"]
    own = GRPOTrainer(
        run_weights.load_base(plan, base) if is_new_adapter else run_weights.load_weights(plan, start, base),
        lambda **_: [],
        args,
        Dataset.from_dict({"prompt": [""]}),
        processing_class=AutoTokenizer.from_pretrained(start, trust_remote_code=False),
        peft_config=run_weights.adapter_config(start) if is_new_adapter else None,
    )
    own.path_choice.keep_to({name: plan["fast_paths"][name] for name in ("packed_loss", "skipping")})
    own.set_fast_paths()
    # TRL's loss reads these from the trainer, and `args` would have it start an engine.
    for name in filter(_OF_VLLM.match, settings.keys() & dir(own)):
        setattr(own, name, settings[name])
    if plan["lora"] is not None and (changed := run_weights.configured(plan, own.model.config)):
        raise ValueError(f"the run loaded its base model with another {changed[0]}")
    if is_new_adapter:
        run_weights.require_same_base(plan, own.model)
    for name in own.model.peft_config if plan["lora"] is not None else ():
        match_adapter(own.model, start if name == "default" else start / name, name)
    if plan["lora"] is None:
        run_weights.restore_padding(plan, own.model, base)
    if own.ref_model and tensors_digest(own.ref_model.named_parameters()) != plan["bound"]["model.reference"]:
        raise ValueError("the reference model was not the starting model")
    if settings["gradient_checkpointing"]:
        getattr(own.model, f"{CHECKPOINTING}_enable")()
    own.model = own.accelerator.prepare_model(own.model, evaluation_mode=True).train()  # autocast, and no DDP
    own.create_optimizer()
    weights = dict(own.model.named_parameters())
    pairs = [(one, weights[name.replace(".ref.", ".default.")]) for name, one in weights.items() if ".ref." in name]
    if not all(torch.equal(reference.to(first.dtype), first) for reference, first in pairs):
        raise ValueError("the reference adapter was not the starting adapter")
    return own


@contextlib.contextmanager
def as_stock(trainer: GRPOTrainer) -> Iterator[Any]:
    """Stock TRL's trainer over the same model. It repeats each prompt and computes logits for it.

    So its layers are checkpointed, and its head takes few words of the vocabulary at a time.
    """
    stock: Any = copy.copy(trainer)
    stock.__class__ = trl.GRPOTrainer
    is_new = not is_checkpointing(trainer.model) and trainer.model.supports_gradient_checkpointing
    if is_new:
        getattr(trainer.model, f"{CHECKPOINTING}_enable")()
    try:
        with head_tile(_STOCK_TILE):
            yield stock
    finally:
        if is_new:
            getattr(trainer.model, f"{CHECKPOINTING}_disable")()


def load_weights(trainer: GRPOTrainer, folder: Path) -> None:
    trainer._load_from_checkpoint(str(folder))


def accumulate_gradient(trainer: Any, micro_batches: list[Batch]) -> None:
    """Make the forward and backward passes of one optimiser step."""
    trainer.current_gradient_accumulation_steps = len(micro_batches)
    for number, batch in enumerate(micro_batches, 1):
        trainer.accelerator.gradient_state._set_sync_gradients(number == len(micro_batches))
        trainer._compute_loss(trainer.model, batch).backward()
    trainer._metrics["train"].clear()
