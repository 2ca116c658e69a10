"""A run's steps computed again from its ledger, by the path that the run took."""

import contextlib
import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import get_scheduler
from trl.trainer.callbacks import SyncRefModelCallback

from vouchrl.core.episode import Episode
from vouchrl.core.errors import CheckFailed
from vouchrl.runs.ledger import Step, recorded_episode
from vouchrl.runs.plans import Plan, has_own_rollout
from vouchrl.runs.schedule import rounds_of, trained_of
from vouchrl.train.loss.batch import Padding, batch_of, loss_mask
from vouchrl.train.loss.checks import per_token
from vouchrl.train.loss.engine_gap import EngineGap, has_loss_distribution
from vouchrl.train.rounding import MARGIN, SAME_GRADIENT, other_rounding, precision_of
from vouchrl.train.samplers.decoding import Decoding
from vouchrl.train.trl.environment_batch import logps_of, logps_when_sampled
from vouchrl.train.trl.replay import accumulate_gradient, as_stock, replay_trainer
from vouchrl.verify.draws import Draws, Fit, end_fault, generation_settings
from vouchrl.verify.logits import Logits
from vouchrl.verify.states import TrainingState, distance, norm

_SKETCH = 2**14  # how many of a gradient's entries are kept, to compare two replays by


@dataclass(frozen=True)
class _Sampled:
    """An episode, with what TRL computed for it when its batch was sampled."""

    episode: Episode
    trained_tokens: int
    """How many tokens the loss covers in the episode's whole batch."""
    logps: dict[str, Tensor]
    """The episode's row of each table that `logps_when_sampled` gave."""


@dataclass(frozen=True)
class Measured:
    number: int
    recorded_norm: float | None
    norm: float
    sketch: Tensor
    fit: Fit | None
    """None if the step sampled nothing, or sampled without our sampler."""
    sampling_fault: str | None
    rate_fault: str | None


class Stepper:
    """On the machine that made the run, and with as many threads, its steps repeat bit for bit."""

    def __init__(self, run: Path, plan: Plan, base: str | None, scratch: str) -> None:
        self._plan, self.trainer = plan, replay_trainer(run, plan, base, scratch)
        trainer, stops = self.trainer, plan["bound"]["model.stop_tokens"]
        self._padding = Padding(trainer.args, trainer.processing_class.pad_token_id, stops)
        self.state, self.precision = TrainingState(trainer), precision_of(trainer.model, plan)
        choice, rows = trainer.path_choice, trainer.args.per_device_train_batch_size
        kind = choice.sampler if trainer.fast_paths.sampler.enabled else None
        self.draws = Draws(Logits(trainer.model, choice.has_tree_sampler, rows), self.precision, kind)
        self._engine_gap = EngineGap(is_sharded=False)
        self.sampled: dict[str, _Sampled] = {}
        self.stock_gaps: list[tuple[float, float]] = []
        """For each sample that was held to stock TRL's loss, the relative gap and what rounding allows."""
        self.follows_schedule = True

    def step(self, step: Step, is_twin: bool = False, against_stock: bool = False) -> Measured:
        """A twin is a second replay under `other_rounding`, which the caller has turned on."""
        for rows in step.batches():
            self._add_batch(list(map(recorded_episode, trained_of(rows, self._plan))), step.own_sampler(self._plan))
        rounds = [list(map(recorded_episode, some)) for rows in step.batches() for some in rounds_of(rows, self._plan)]
        new = [episode for some in rounds for episode in some]
        engine_fault = (
            None if is_twin or "sampling" in step.line else next(filter(None, map(self._engine_fault, rounds)), None)
        )
        micro_batches = [[self.sampled[name] for name in names] for names in step.line["micro_batches"]]
        if against_stock and self.trainer.fast_paths.packed_loss.enabled:
            self._hold_to_stock(micro_batches)
        is_drawn = bool(new) and step.own_sampler(self._plan)
        with self.draws.logits.keeping() if is_drawn else contextlib.nullcontext():
            accumulate_gradient(self.trainer, list(map(self._batch, micro_batches)))
        settings = generation_settings(self._plan, step.line.get("sampling", {}))
        fault = engine_fault or self._sampling_fault(new, settings, is_drawn)
        fit = self._fit(new, settings, is_twin) if is_drawn and not fault else None
        gradient = [weight.grad.flatten() for weight in self.state.weights if weight.grad is not None]
        stride = sum(map(len, gradient)) // _SKETCH | 1
        sketch = torch.cat([part[::stride].float() for part in gradient]).cpu()
        del gradient
        rate, recorded = self._scheduled_rate(step), step.line["learning_rate"]
        is_scheduled = math.isclose(rate, recorded, rel_tol=1e-6)
        rate_fault = None if is_scheduled else f"its learning rate is {recorded}, but the plan's schedule gives {rate}"
        size = self._update(step.number, rate)
        if new:
            self.sampled = {name: row for name, row in self.sampled.items() if row.episode.batch == new[-1].batch}
        return Measured(step.number, step.line["grad_norm"], size, sketch, fit, fault, rate_fault)

    def _sampling_fault(self, episodes: list[Episode], settings: dict[str, Any], is_drawn: bool) -> str | None:
        grpo = self._plan["grpo"]
        if has_own_rollout(self._plan) or grpo["use_vllm"] or grpo["use_transformers_continuous_batching"]:
            return None
        # One rank that leaves our sampler marks the whole step, although the others have kept to it.
        if episodes and not is_drawn and all(episode.logprobs for episode in episodes):
            return "it is said to have been sampled by transformers, which gives none of its log-probabilities"
        return end_fault(episodes, self._plan, settings) if is_drawn else None

    def _engine_fault(self, episodes: list[Episode]) -> str | None:
        """vLLM's log-probabilities weigh each update, so they have to be the model's."""
        grpo, trainer = self._plan["grpo"], self.trainer
        if not grpo["use_vllm"] or "rollout_func" in self._plan["bound"]:
            return None
        if self._plan["format"] < 4 and not grpo["vllm_importance_sampling_correction"]:
            return None  # such a run never compared them, and they weighed nothing
        batch = batch_of(episodes, self._padding, 0)
        if not has_loss_distribution(grpo, "sampling_mask" in batch) or trainer.path_choice.comparable != "all":
            return None
        if not (where := loss_mask(batch)).any():
            return None

        def compute() -> Tensor:
            with torch.no_grad():
                logps: Tensor = logps_of(trainer, trainer.model, batch)
            return logps[where]

        gaps = (compute() - per_token([episode.logprobs for episode in episodes], where)[where]).abs()
        try:
            self._engine_gap.check(gaps, trainer.model, compute, f"batch {episodes[0].batch}")
        except CheckFailed as error:
            return str(error)
        return None

    def _fit(self, episodes: list[Episode], settings: dict[str, Any], is_twin: bool) -> Fit:
        decoding = Decoding.from_settings(settings, self.trainer.loss_temperature)
        with self.trainer.accelerator.autocast():
            fit = self.draws.fit(episodes, decoding, has_draws=not (is_twin or has_own_rollout(self._plan)))
            if not is_twin:
                self.draws.allow_for_rounding(episodes, fit, decoding)
        return fit

    def _scheduled_rate(self, step: Step) -> float:
        args, length = self.trainer.args, step.line["max_steps"]
        dummy = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
        schedule = get_scheduler(
            args.lr_scheduler_type, dummy, args.get_warmup_steps(length), length, args.lr_scheduler_kwargs
        )
        if not hasattr(schedule, "lr_lambdas"):  # it follows evaluation scores, which the ledger does not hold
            self.follows_schedule = False
            return float(step.line["learning_rate"])
        return float(args.learning_rate * schedule.lr_lambdas[0](step.number - 1))

    def _update(self, number: int, rate: float) -> float:
        """Returns the gradient's norm before clipping."""
        trainer, args = self.trainer, self.trainer.args
        most = args.max_grad_norm if args.max_grad_norm > 0 else math.inf
        size = float(torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), most))
        for group in trainer.optimizer.param_groups:
            group["lr"] = rate
        trainer.optimizer.step()
        trainer.model.zero_grad()
        if args.sync_ref_model and number % args.ref_model_sync_steps == 0:
            SyncRefModelCallback.sync_target_model(trainer.model, trainer.ref_model, args.ref_model_mixup_alpha)
        return size

    def _batch(self, rows: list[_Sampled]) -> Any:
        logps = {name: self._padding([row.logps[name] for row in rows]) for name in rows[0].logps}
        return {**batch_of([row.episode for row in rows], self._padding, rows[0].trained_tokens), **logps}

    def _add_batch(self, episodes: list[Episode], is_own: bool) -> None:
        """Compute what TRL computes when it samples a batch."""
        tokens = self._padding.trained_tokens(episodes)
        self.trainer.path_choice.qualify_loss(batch := batch_of(episodes, self._padding, tokens))
        tables = logps_when_sampled(self.trainer, batch)
        if not is_own and all(episode.logprobs for episode in episodes):
            tables["sampling_per_token_logps"] = self._padding([episode.logprobs for episode in episodes])
        for row, episode in enumerate(episodes):
            logps = {name: rows[row, : len(episode.mask)] for name, rows in tables.items()}
            self.sampled[episode.id] = _Sampled(episode, tokens, logps)

    def _hold_to_stock(self, micro_batches: list[list[_Sampled]]) -> None:
        """Compare our gradient with stock TRL's on two neighbouring episodes, which nobody can know beforehand."""
        pairs = [rows[first : first + 2] for rows in micro_batches for first in range(0, len(rows), 2)]
        if not (
            pairs := [rows for rows in pairs if rows[0].episode.advantage and self._padding.is_trained(rows[0].episode)]
        ):
            return
        batch = self._batch(random.SystemRandom().choice(pairs))

        def gradient(trainer: Any) -> list[Tensor]:
            controller = self.state.controller
            accumulate_gradient(trainer, [batch])
            parts = [torch.zeros_like(w) if w.grad is None else w.grad for w in self.state.weights]
            trainer.model.zero_grad()
            self.state.controller = controller
            return parts

        ours = gradient(self.trainer)
        with as_stock(self.trainer) as stock:
            gap, allowed = distance(ours, gradient(stock)), SAME_GRADIENT * (size := norm(ours))
        if gap > allowed:
            with other_rounding(self.trainer.model, self.precision):
                allowed += MARGIN * distance(ours, gradient(self.trainer))
        if size or gap:
            self.stock_gaps.append((gap / (size or gap), allowed / (size or gap)))
