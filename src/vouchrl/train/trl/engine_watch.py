"""Comparing vLLM with the trainer at each batch: on the batch's own tokens if it can, or else on a probe."""

from typing import Any

import torch
from torch import Tensor

from vouchrl.train import ranks
from vouchrl.train.loss.batch import Batch, signal_mask
from vouchrl.train.loss.engine_gap import EngineGap, has_loss_distribution, logprobs_within
from vouchrl.train.models import dropout_is_on, evaluating, is_sharded
from vouchrl.train.samplers.protocol import Request
from vouchrl.train.trl.environment_batch import logps_of
from vouchrl.train.trl.internals import patched
from vouchrl.train.trl.vllm import VllmSampler

METRIC = "sampling/logprob_gap"

_PROBE_CONTEXT, _PROBE_TOKENS = 32, 32


class EngineWatch:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._gap = trainer, EngineGap(is_sharded(trainer.args))

    def add(self, batch: Batch) -> None:
        """Mark a new batch for the comparison that the loss's pass makes, and probe the engine if none will be made."""
        trainer, engine = self._trainer, self._trainer.engine
        is_same = trainer.rollout_func is None and engine.is_processed and "pixel_values" not in batch
        is_same = is_same and not trainer.sampling_changes.of_vllm()
        is_same = is_same and has_loss_distribution(vars(trainer.args), engine.has_masks)
        batch["sampled_by_vllm"] = torch.tensor(is_same)
        is_compared = is_same and bool(signal_mask(batch).any()) and not dropout_is_on(trainer.model)
        if not all(ranks.all_gather(is_compared and trainer.path_choice.comparable == "all")):
            self._probe(batch)

    def compare(self, gaps: Tensor, batch: Batch, where: Tensor) -> None:
        """`gaps` are the differences at the tokens `where`."""
        trainer = self._trainer

        def compute() -> Tensor:
            with patched(trainer, _loss_inputs=None), evaluating(trainer.model):
                logps: Tensor = logps_of(trainer, trainer.model, batch)
            return logps[where]

        self._log(self._gap.check(gaps, trainer.model, compute, f"batch {batch['episodes'][0].batch}"))

    def _probe(self, batch: Batch) -> None:
        """Have the engine go on from the end of a prompt, under settings that leave its distribution the model's."""
        trainer, episode = self._trainer, batch["episodes"][0]
        context = episode.prompt_ids[-min(_PROBE_CONTEXT, trainer.engine.context // 2) :]
        sampler = VllmSampler(trainer, trainer.engine.neutral() | {"ignore_eos": True}, alone=True)
        [sample] = sampler.sample([Request(context, episode.seed, _PROBE_TOKENS)])
        sample.supports = sample.supports if trainer.engine.is_processed else []

        def compute() -> Tensor:
            with torch.no_grad(), evaluating(trainer.model), trainer.accelerator.autocast():
                return logprobs_within(trainer.model, context, sample)

        def check() -> None:
            gaps = (compute() - torch.tensor(sample.logprobs)).abs()
            self._log(self._gap.check(gaps, trainer.model, compute, f"a probe after batch {episode.batch}"))
            trainer.checks.count(gaps)

        ranks.on_all_ranks(check)

    def _log(self, gap: float) -> None:
        self._trainer._metrics["train" if self._trainer.model.training else "eval"][METRIC].append(gap)
