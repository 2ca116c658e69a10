"""A run's steps computed again from its ledger, twice: by stock TRL's loss, and by the path that the run took."""

import copy
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from torch import Tensor
from transformers import AutoTokenizer, get_scheduler
from trl.trainer.callbacks import SyncRefModelCallback
from trl.trainer.utils import pad, use_adapter

from vouchrl.runs import layout
from vouchrl.runs.ledger import Row, Step
from vouchrl.runs.plans import Plan
from vouchrl.train import resuming, stored
from vouchrl.train.batches import Batch
from vouchrl.train.checks import per_token
from vouchrl.train.fast_trainer import FastTrainer
from vouchrl.train.provenance import tensors_digest

# The plan may be a stranger's, so it sets only what the loss and the optimiser read.
_SETTINGS = (
    "activation_checkpointing", "adam_beta1", "adam_beta2", "adam_epsilon", "beta", "bf16", "cast_lm_head_to_fp32",
    "delta", "disable_dropout", "entropy_coef", "entropy_coef_delta", "entropy_coef_max", "entropy_coef_min",
    "entropy_target", "epsilon", "epsilon_high", "importance_sampling_level", "learning_rate", "loss_type",
    "lr_scheduler_kwargs", "lr_scheduler_type", "mask_truncated_completions", "max_completion_length", "max_grad_norm",
    "num_generations", "num_iterations", "off_policy_mask_threshold", "optim", "optim_args", "pad_to_multiple_of",
    "per_device_train_batch_size", "ref_model_mixup_alpha", "ref_model_sync_steps", "router_aux_loss_coef",
    "sapo_temperature_neg", "sapo_temperature_pos", "seed", "sync_ref_model", "temperature", "top_entropy_quantile",
    "use_adaptive_entropy", "use_bias_correction_kl", "vespo_k_neg", "vespo_k_pos", "vespo_lambda_neg",
    "vespo_lambda_pos", "warmup_steps", "weight_decay",
)  # fmt: skip
_CARRIED = ("old_per_token_logps", "ref_per_token_logps")


@dataclass(frozen=True)
class Measured:
    logprob_gaps: Tensor
    """Between the ledger's and stock TRL's, for each token that was sampled during the step."""
    learning_rate: float
    stock_norm: float
    own_norm: float
    gradient_gap: float
    """The L2 distance between the two gradients, which is all rounding."""
    update_norm: float


def _norm(tensors: list[Tensor]) -> float:
    return float(torch.stack([tensor.detach().float().norm() for tensor in tensors]).norm())


def _distance(first: list[Tensor], second: list[Tensor]) -> float:
    return _norm([(a.detach().float() - b.detach().float()).norm() for a, b in zip(first, second, strict=True)])


def _trainer(run: Path, plan: Plan, base: str | None, scratch: str) -> Any:
    settings, start, ranks = plan["grpo"], run / layout.START, plan["bound"]["world_size"]
    args = trl.GRPOConfig(
        scratch,
        use_cpu=not torch.accelerator.is_available(),
        report_to="none",
        # The mean over ranks is the same sum as that many times more micro-batches.
        **{name: settings[name] * ranks for name in ("gradient_accumulation_steps", "steps_per_generation")},
        **{name: settings[name] for name in _SETTINGS},
    )
    is_new_adapter = plan["lora"] is not None and not plan["model"]["has_ref_adapter"]
    trainer = FastTrainer(
        stored.load_base(plan, base) if is_new_adapter else stored.load_weights(plan, start, base),
        lambda **_: [],
        args,
        Dataset.from_dict({"prompt": [""]}),
        processing_class=AutoTokenizer.from_pretrained(start, trust_remote_code=False),
        peft_config=stored.adapter_config(start) if is_new_adapter else None,
    )
    if is_new_adapter:
        stored.require_same_base(plan, trainer.model)
        trainer._load_from_checkpoint(str(start))
    if trainer.ref_model and tensors_digest(trainer.ref_model.named_parameters()) != plan["bound"]["model.reference"]:
        raise ValueError("the reference model was not the starting model")
    if args.activation_checkpointing:
        trainer.model.activation_checkpointing_enable()
    trainer.model = trainer.accelerator.prepare(trainer.model).train()
    return trainer


class Stepper:
    """The weights follow the run's own path, which repeats bit for bit on the same machine.

    A shadow copy follows stock TRL's gradients instead. How far the two part shows how far rounding alone can go.
    """

    def __init__(self, run: Path, plan: Plan, base: str | None, scratch: str) -> None:
        self._plan, self.own = plan, _trainer(run, plan, base, scratch)
        self.own.create_optimizer()
        self._stock = copy.copy(self.own)
        self._stock.__class__ = trl.GRPOTrainer
        if not plan["fast_paths"]["packed_loss"]["on"]:
            self.own.obstacles = dataclasses.replace(self.own.obstacles, packed_loss="as in the run")
        self._weights = [weight for group in self.own.optimizer.param_groups for weight in group["params"]]
        self._rows: dict[str, Row] = {}
        self._carried: dict[tuple[bool, str, str], Tensor] = {}
        self._branch_shadow()

    def _branch_shadow(self) -> None:
        self._shadow_optimizer = copy.deepcopy(self.own.optimizer)
        self._shadow = [weight for group in self._shadow_optimizer.param_groups for weight in group["params"]]

    def rounding(self) -> float:
        """How far the shadow has parted from the weights since the last checkpoint."""
        return _distance(self._shadow, self._weights)

    def step(self, step: Step) -> Measured:
        gaps = [self._take_in(rows) for rows in step.batches()]
        micro_batches = [[self._rows[name] for name in names] for names in step.line["micro_batches"]]
        stock, own = (self._gradient(trainer, micro_batches) for trainer in (self._stock, self.own))
        norms = _norm(stock), _norm(own), _distance(stock, own)
        rate, before = self._scheduled_rate(step), [weight.detach().clone() for weight in self._weights]
        for optimizer, weights, gradient in [
            (self.own.optimizer, self._weights, own),
            (self._shadow_optimizer, self._shadow, stock),
        ]:
            self._update(optimizer, weights, gradient, rate)
        args = self.own.args
        if args.sync_ref_model and step.number % args.ref_model_sync_steps == 0:
            SyncRefModelCallback.sync_target_model(self.own.model, self.own.ref_model, args.ref_model_mixup_alpha)
        if step.episodes:
            self._keep_batch(step.episodes[-1]["batch"])
        return Measured(torch.cat([torch.empty(0), *gaps]), rate, *norms, _distance(before, self._weights))

    def go_on_from(self, checkpoint: Path) -> tuple[float, float]:
        """Load `checkpoint`. Returns how far its weights were from ours, and its moments as a share of their size."""
        ours = [weight.detach().clone() for weight in self._weights]
        moments = [moment.clone() for moment in self._moments()]
        self._load(checkpoint)
        resuming.load_reference(self.own, checkpoint)
        self._branch_shadow()
        moved = _distance(moments, self._moments()) / max(_norm(moments), 1e-12) if moments else 0.0
        return _distance(ours, self._weights), moved

    def begin_from(self, adopted: Path) -> None:
        """Load the stock checkpoint that the run began from, as the run did."""
        with resuming.keeping_settings(self.own.optimizer):
            self._load(adopted)
        self._branch_shadow()

    def _load(self, checkpoint: Path) -> None:
        if not resuming.load_converted(self.own.model, checkpoint):
            self.own._load_from_checkpoint(str(checkpoint))
        if (file := checkpoint / "optimizer.pt").is_file():
            self.own.optimizer.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))

    def _moments(self) -> list[Tensor]:
        states = [self.own.optimizer.state.get(weight, {}) for weight in self._weights]
        return [
            value for state in states for _, value in sorted(state.items()) if torch.is_tensor(value) and value.ndim
        ]

    def _scheduled_rate(self, step: Step) -> float:
        args, length = self.own.args, step.line["max_steps"]
        dummy = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
        schedule = get_scheduler(
            args.lr_scheduler_type, dummy, args.get_warmup_steps(length), length, args.lr_scheduler_kwargs
        )
        if not hasattr(schedule, "lr_lambdas"):  # it follows evaluation scores, which the ledger does not hold
            return float(step.line["learning_rate"])
        return float(args.learning_rate * schedule.lr_lambdas[0](step.number - 1))

    def _update(self, optimizer: Any, weights: list[Tensor], gradient: list[Tensor], rate: float) -> None:
        for weight, part in zip(weights, gradient, strict=True):
            weight.grad = part
        if self.own.args.max_grad_norm > 0:
            # The model's own order for its weights, since the order of a sum decides its rounding.
            in_order = self.own.model.parameters() if weights is self._weights else weights
            torch.nn.utils.clip_grad_norm_(in_order, self.own.args.max_grad_norm)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()

    def _gradient(self, trainer: Any, micro_batches: list[list[Row]]) -> list[Tensor]:
        trainer.current_gradient_accumulation_steps = len(micro_batches)
        for number, rows in enumerate(micro_batches, 1):
            trainer.accelerator.gradient_state._set_sync_gradients(number == len(micro_batches))
            inputs = self._tensors(rows)
            for name in _CARRIED:
                if (trainer is self.own, name, rows[0]["id"]) in self._carried:
                    kept = [self._carried[trainer is self.own, name, row["id"]] for row in rows]
                    inputs[name] = pad(kept, pad_to_multiple_of=trainer.pad_to_multiple_of)
            trainer._compute_loss(trainer.model, inputs).backward()
        trainer._metrics["train"].clear()
        gradient = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self._weights]
        trainer.model.zero_grad()
        return gradient

    def _is_dropped(self, row: Row) -> bool:
        stops = [*self._plan["bound"]["model.stop_tokens"], self.own._tokenizer.pad_token_id]
        return bool(self.own.mask_truncated_completions and row["completion_ids"][-1] not in stops)

    def _tensors(self, rows: list[Row]) -> Batch:
        """The rows as TRL's loss takes them."""

        def padded(values: list[list[int]], side: str, filler: int = 0) -> Any:
            tensors = [torch.tensor(value) for value in values]
            return pad(tensors, filler, side, self.own.pad_to_multiple_of).to(self.own.args.device)

        filler, batch = self.own._tokenizer.pad_token_id, rows[0]["batch"]
        counted = [row for row in self._rows.values() if row["batch"] == batch and not self._is_dropped(row)]
        return {
            "prompt_ids": padded([row["prompt_ids"] for row in rows], "left", filler),
            "prompt_mask": padded([[1] * len(row["prompt_ids"]) for row in rows], "left"),
            "completion_ids": padded([row["completion_ids"] for row in rows], "right", filler),
            "completion_mask": padded([[int(not self._is_dropped(row))] * len(row["mask"]) for row in rows], "right"),
            "tool_mask": padded([row["mask"] for row in rows], "right"),
            "advantages": torch.tensor([row["advantage"] for row in rows], device=self.own.args.device),
            "num_items_in_batch": torch.tensor(sum(sum(row["mask"]) for row in counted), device=self.own.args.device),
        }

    @torch.no_grad()
    def _take_in(self, rows: list[Row]) -> Tensor:
        """Compute what TRL computes when it samples a batch. Returns the gaps to the ledger's log-probabilities."""
        self._rows |= {row["id"]: row for row in rows}
        inputs, args = self._tensors(rows), self.own.args
        ids, mask = (torch.cat([inputs[f"prompt_{p}"], inputs[f"completion_{p}"]], 1) for p in ("ids", "mask"))

        def logps(trainer: Any, model: Any) -> Any:
            width, size = inputs["completion_ids"].shape[1], args.per_device_train_batch_size
            return trainer._get_per_token_logps_and_entropies(model, ids, mask, width, size)[0]

        def carry(trainer: Any, name: str, table: Tensor) -> None:
            for row, figures in zip(rows, table, strict=True):
                self._carried[trainer is self.own, name, row["id"]] = figures[: len(row["mask"])]

        current = logps(self._stock, self.own.model)
        if args.gradient_accumulation_steps % (args.steps_per_generation * args.num_iterations):
            carry(self._stock, _CARRIED[0], current)
            carry(self.own, _CARRIED[0], logps(self.own, self.own.model))
        for trainer in (self._stock, self.own) if args.beta else ():
            if trainer.ref_model is not None:
                carry(trainer, _CARRIED[1], logps(trainer, trainer.ref_model))
            else:
                with use_adapter(trainer.model, "ref" if self._plan["model"]["has_ref_adapter"] else None):
                    carry(trainer, _CARRIED[1], logps(trainer, trainer.model))
        if not self._plan["own_sampler"]:
            return torch.empty(0)
        gaps = (current.float() - per_token([row["logprobs"] for row in rows], current)).abs()
        sampled: Tensor = gaps[(inputs["completion_mask"] * inputs["tool_mask"]).bool()]
        return sampled.cpu()

    def _keep_batch(self, batch: int) -> None:
        self._rows = {name: row for name, row in self._rows.items() if row["batch"] == batch}
        self._carried = {key: value for key, value in self._carried.items() if key[2] in self._rows}
