"""A run's steps computed again from its ledger, twice: by stock TRL's loss, and by the path that the run took."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import get_scheduler
from trl.trainer.callbacks import SyncRefModelCallback

from vouchrl.core.episode import Episode
from vouchrl.runs.ledger import Step, recorded_episode
from vouchrl.runs.plans import Plan
from vouchrl.train.checkpoint_weights import keeping_settings
from vouchrl.train.loss.batch import Padding, batch_of, loss_mask
from vouchrl.train.loss.checks import per_token
from vouchrl.train.saved_state import load_reference
from vouchrl.train.trl.environment_batch import logps_of, logps_when_sampled
from vouchrl.train.trl.replay import accumulate_gradient, load_weights, replay_trainers


@dataclass(frozen=True)
class _Sampled:
    """An episode, with what TRL computed for it when its batch was sampled."""

    episode: Episode
    trained_tokens: int
    """How many tokens the loss covers in the episode's whole batch."""
    logps: dict[Any, dict[str, Tensor]]
    """For each of the two trainers, the episode's row of each table that `logps_when_sampled` gave."""


@dataclass(frozen=True)
class Measured:
    logprob_gaps: Tensor
    """The gap between the ledger's log-probability and stock TRL's, for each token that was sampled during the step."""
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


class Stepper:
    """The weights follow the run's own path, which repeats bit for bit on the same machine.

    A shadow copy follows stock TRL's gradients instead. The distance between the two measures rounding.
    """

    def __init__(self, run: Path, plan: Plan, base: str | None, scratch: str) -> None:
        self._plan, (self.own, self._stock) = plan, replay_trainers(run, plan, base, scratch)
        stops = plan["bound"]["model.stop_tokens"]
        self._padding = Padding(self.own.args, self.own.processing_class.pad_token_id, stops)
        self._weights = [weight for group in self.own.optimizer.param_groups for weight in group["params"]]
        self._sampled: dict[str, _Sampled] = {}
        self._branch_shadow()

    def _branch_shadow(self) -> None:
        self._shadow_optimizer = copy.deepcopy(self.own.optimizer)
        self._shadow = [weight for group in self._shadow_optimizer.param_groups for weight in group["params"]]

    def rounding(self) -> float:
        """The distance between the shadow copy and the weights, which has grown since the last checkpoint."""
        return _distance(self._shadow, self._weights)

    def step(self, step: Step) -> Measured:
        has_logprobs = step.own_sampler(self._plan)
        gaps = [self._add_batch(list(map(recorded_episode, rows)), has_logprobs) for rows in step.batches()]
        micro_batches = [[self._sampled[name] for name in names] for names in step.line["micro_batches"]]
        stock, own = (self._gradient(trainer, micro_batches) for trainer in (self._stock, self.own))
        norms = _norm(stock), _norm(own), _distance(stock, own)
        rate, before = self._scheduled_rate(step), [weight.detach().clone() for weight in self._weights]
        self._update(self.own.optimizer, self._weights, own, rate)
        self._update(self._shadow_optimizer, self._shadow, stock, rate)
        args = self.own.args
        if args.sync_ref_model and step.number % args.ref_model_sync_steps == 0:
            SyncRefModelCallback.sync_target_model(self.own.model, self.own.ref_model, args.ref_model_mixup_alpha)
        if step.episodes:
            newest = step.episodes[-1]["batch"]
            self._sampled = {name: row for name, row in self._sampled.items() if row.episode.batch == newest}
        return Measured(torch.cat([torch.empty(0), *gaps]), rate, *norms, _distance(before, self._weights))

    def load_and_compare(self, checkpoint: Path) -> tuple[float, float]:
        """Load `checkpoint`. Returns the distance of its weights from ours, and the relative one of its moments."""
        ours = [weight.detach().clone() for weight in self._weights]
        moments = [moment.clone() for moment in self._moments()]
        self._load(checkpoint)
        if self.own.args.sync_ref_model:
            load_reference(self.own.ref_model, checkpoint)
        self._branch_shadow()
        moved = _distance(moments, self._moments()) / max(_norm(moments), 1e-12) if moments else 0.0
        return _distance(ours, self._weights), moved

    def begin_from(self, adopted: Path) -> None:
        """Load the stock checkpoint that the run began from, as the run did."""
        with keeping_settings(self.own.optimizer):
            self._load(adopted)
        self._branch_shadow()

    def _load(self, checkpoint: Path) -> None:
        load_weights(self.own, checkpoint)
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

    def _gradient(self, trainer: Any, micro_batches: list[list[_Sampled]]) -> list[Tensor]:
        batches: list[Any] = []
        for rows in micro_batches:
            logps = {name: self._padding([row.logps[trainer][name] for row in rows]) for name in rows[0].logps[trainer]}
            batches.append({**batch_of([row.episode for row in rows], self._padding, rows[0].trained_tokens), **logps})
        accumulate_gradient(trainer, batches)
        gradient = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self._weights]
        trainer.model.zero_grad()
        return gradient

    @torch.no_grad()
    def _add_batch(self, episodes: list[Episode], has_logprobs: bool) -> Tensor:
        """Compute what TRL computes when it samples a batch. Returns the gaps to the ledger's log-probabilities."""
        batch = batch_of(episodes, self._padding, tokens := self._padding.trained_tokens(episodes))
        tables = {trainer: logps_when_sampled(trainer, batch) for trainer in (self._stock, self.own)}
        for row, episode in enumerate(episodes):
            logps = {
                t: {name: rows[row, : len(episode.mask)] for name, rows in own.items()} for t, own in tables.items()
            }
            self._sampled[episode.id] = _Sampled(episode, tokens, logps)
        if not has_logprobs:
            return torch.empty(0)
        if (current := tables[self._stock].get("old_per_token_logps")) is None:
            current = logps_of(self._stock, self.own.model, batch)
        gaps: Tensor = (current.float() - per_token([episode.logprobs for episode in episodes], current)).abs()
        return gaps[loss_mask(batch)].cpu()
