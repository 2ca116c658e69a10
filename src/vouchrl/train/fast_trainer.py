"""TRL's GRPO trainer without the repeated work. The loss, the optimiser and the schedule stay TRL's."""

import functools
import logging
import math
from typing import Any

import numpy as np
import torch
import trl
from torch import Tensor, nn
from trl.trainer.utils import is_async_callable

from vouchrl.core.episode import Episode, Score
from vouchrl.core.errors import CheckFailed, Fault, VouchError
from vouchrl.core.seeds import derive_seed
from vouchrl.evidence.canonical import plain
from vouchrl.grading.scores import distinct_names, guarded, guarded_async
from vouchrl.train import ranks
from vouchrl.train.batches import Batch, regrouped
from vouchrl.train.checks import Checks, CollapseWatch, check_episode, per_token
from vouchrl.train.fast import attention
from vouchrl.train.fast.decoding import Decoding
from vouchrl.train.fast.packed import packed_logps
from vouchrl.train.fast.sampler import Sample, Sampler
from vouchrl.train.fast.support import Obstacles
from vouchrl.train.hooks import changed
from vouchrl.train.models import bare, dropout_is_on, generation_settings, is_full_precision

log = logging.getLogger(__name__)


class FastTrainer(trl.GRPOTrainer):
    """`trl.GRPOTrainer` with the fast paths, and the checks of each step.

    Attributes:
        obstacles: for each fast path, why it is not taken, or None.
        checks: what the steps so far have checked, and what they could not.
        episodes: this process's part of the newest training batch.
        micro_batches: the episodes of each micro-batch of the current optimiser step.
    """

    _buffered_inputs: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        adapter = getattr(self.model, "active_peft_config", None)
        self.obstacles = Obstacles.of(self.model.config, self.args, adapter, self._generation_settings())
        if self.obstacles.sampler is None or self.obstacles.packed_loss is None:
            for model in filter(None, [self.model, self.ref_model]):
                attention.install(model)
        if (notice := self.obstacles.notice()) and self.accelerator.is_main_process:
            log.warning(notice)
        self.checks = Checks()
        self.episodes: list[Episode] = []
        self.micro_batches: list[list[Episode]] = []
        self._collapse = CollapseWatch()
        self._evaluation_batches = 0
        self._micro_batches_step = -1
        # What one overridden method hands to another that TRL calls from within it.
        self._rollout: list[Episode] = []
        self._turns: list[list[Sample]] = []
        self._sampler: Sampler | None = None
        self._whole_batch: Batch | None = None
        self._loss_inputs: Batch | None = None

    functools.update_wrapper(__init__, trl.GRPOTrainer.__init__, assigned=())  # so that it shows TRL's signature

    def _send_telemetry(self) -> None:
        """Nothing calls out unasked."""

    # Rollouts

    def _generation_settings(self) -> dict[str, Any]:
        return generation_settings(self.model.generation_config, getattr(self, "generation_config", None))

    def _new_sampler(self, **changes: Any) -> Sampler:
        return Sampler(bare(self.model), Decoding.from_settings({**self._generation_settings(), **changes}))

    def _new_episodes(self, count: int) -> list[Episode]:
        """This process's episodes of the next batch. Their seeds follow from the run's seed and their place."""
        if self.model.training:
            size, batch = self.num_generations, self._step // (self.args.steps_per_generation * self.num_iterations)
            origin = derive_seed(self.args.seed, "train")
        else:
            size, batch = self.num_generations_eval, self._evaluation_batches
            origin = derive_seed(self.args.seed, "eval")
            self._evaluation_batches += 1
        first = self.accelerator.process_index * count
        places = [divmod(row, size) for row in range(first, first + count)]
        return [Episode(batch, group, sample, derive_seed(origin, batch, group, sample)) for group, sample in places]

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        self._rollout = self._new_episodes(len(inputs))
        try:
            # Wrapped on the instance, so that it sees the scores after any subclass has shaped them.
            with changed(self, _calculate_rewards=functools.partial(self._record_rewards, self._calculate_rewards)):
                batch: Batch = super()._generate_and_score_completions(self._play(inputs))
        finally:
            episodes, self._rollout, self._turns, self._sampler = self._rollout, [], [], None
        if self._sampled_by_us():
            batch.pop("sampling_per_token_logps", None)  # stock has none, and the off-policy mask would use them
        batch.update(episodes=episodes, sampled_at_step=torch.tensor(self.state.global_step))
        if "old_per_token_logps" in batch:
            self._check_logprobs(batch, batch["old_per_token_logps"], _loss_mask(batch))
        if self.model.training:
            self.episodes, self._whole_batch = episodes, batch
            self._collapse.add(episodes)
        return batch

    def _play(self, inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Get ready for TRL's generation, and return the rows that it is to see."""
        if self._sampled_by_us():
            self._sampler = self._new_sampler()
        return inputs

    def _sampled_by_us(self) -> bool:
        return self.obstacles.sampler is None and self.rollout_func is None

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        if self._sampler is None:
            return super()._generate_single_turn(prompt_ids, *args, **kwargs)
        # TRL's tool loop does not say which episodes a later turn is for, so those are seeded by their place in it.
        seeds = [derive_seed(episode.seed, len(self._turns)) for episode in self._rollout[: len(prompt_ids)]]
        most = self.generation_config.max_new_tokens
        context = self.model.config.max_position_embeddings
        samples = self._sampler.sample(prompt_ids, seeds, [most or context - len(ids) for ids in prompt_ids])
        self._turns.append(samples)
        return [list(sample.tokens) for sample in samples], [list(sample.logprobs) for sample in samples], None

    def _generate(self, prompts: list[Any]) -> Any:
        output = super()._generate(prompts)
        self._sampler = None  # its cache is freed before the passes that follow
        if self._rollout:
            self._record_rollout(prompts, output)
        for episode in self._rollout:
            check_episode(episode)
        return output

    def _record_rollout(self, prompts: list[Any], output: tuple[Any, ...]) -> None:
        """Fill in the episodes from what TRL generated."""
        prompt_ids, completion_ids, masks, completions, logprobs = output[:5]
        parts = {"prompts": prompt_ids, "completions": completion_ids, "masks": masks, "logprobs": logprobs}
        for name, part in parts.items():
            if part is not None and len(part) != len(prompts):
                raise CheckFailed(f"the rollout gave {len(part)} {name} for a batch of {len(prompts)}")
        for row, episode in enumerate(self._rollout):
            episode.prompt, episode.prompt_ids = prompts[row], list(map(int, prompt_ids[row]))
            episode.completion_ids = list(map(int, completion_ids[row]))
            episode.mask = [1] * len(completion_ids[row]) if masks is None else list(map(_exact, masks[row]))
            said = completions[row]
            episode.messages = [{"role": "assistant", "content": said}] if isinstance(said, str) else said
            if logprobs is not None:
                episode.logprobs = [math.nan if value is None else float(value) for value in logprobs[row]]
            if len(self._turns) == 1:
                episode.entropies = self._turns[0][row].entropies

    def _calculate_rewards(self, inputs: list[dict[str, Any]], prompts: list[Any], *args: Any) -> Tensor:
        graders: list[Any] = self.reward_funcs  # type: ignore[has-type]
        faults: list[VouchError] = []
        self.reward_funcs = [_guard(*pair, faults) for pair in zip(self.reward_func_names, graders, strict=True)]
        try:
            rewards: Tensor = super()._calculate_rewards(inputs, prompts, *args)
        finally:
            self.reward_funcs = graders
        ranks.together(lambda: _raise_first(faults))
        for name, grader, column in zip(self.reward_func_names, graders, rewards.T, strict=True):
            if isinstance(grader, nn.Module) and not column.isfinite().all():
                raise Fault(f"reward model {name} returned a score that is not finite")
        return rewards

    def _record_rewards(self, calculate: Any, inputs: list[dict[str, Any]], prompts: list[Any], *args: Any) -> Tensor:
        """Put on the episodes the scores that TRL will compute advantages from."""
        rewards: Tensor = calculate(inputs, prompts, *args)
        if rewards.isinf().any():
            raise Fault("_calculate_rewards returned a score that is not finite")
        names, first = distinct_names(self.reward_func_names), self.accelerator.process_index * len(prompts)
        given = [{key: value for key, value in row.items() if key != "prompt"} for row in inputs]
        for place, (episode, row) in enumerate(zip(self._rollout, rewards[first:].tolist(), strict=False)):
            episode.columns = given[place] if not place or plain(given[place]) != plain(given[place - 1]) else None
            episode.scores = {
                name: _as_trained(score, episode.scores.get(name)) for name, score in zip(names, row, strict=True)
            }
        return rewards

    # The loss

    def _prepare_inputs(self, generation_batch: Any) -> Batch:
        inputs: Batch = super()._prepare_inputs(generation_batch)
        if not self.model.training:
            return inputs
        whole, self._whole_batch = self._whole_batch, None
        if whole is not None and self.obstacles.regrouping is None:
            self._buffered_inputs = regrouped(self._buffered_inputs, whole, self.args.gradient_accumulation_steps)
            inputs = self._buffered_inputs[self._step % self.args.steps_per_generation]
        if self._micro_batches_step != self.state.global_step:
            self.micro_batches, self._micro_batches_step = [], self.state.global_step
        self.micro_batches.append(inputs.get("episodes", []))
        return inputs

    def _compute_loss(self, model: nn.Module, inputs: Batch) -> Any:
        if "episodes" in inputs:
            self.checks.check_tokens(inputs, self.mask_truncated_completions)
        self._loss_inputs = inputs
        try:
            return super()._compute_loss(model, inputs)
        finally:
            self._loss_inputs = None

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **extras: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        inputs, aux_loss = self._loss_inputs, None
        wanted = attention_mask[:, -logits_to_keep:].bool() if inputs is None else _loss_mask(inputs)
        if self.obstacles.packed_loss or compute_aux_loss or any(value is not None for value in extras.values()):
            logps, entropies, aux_loss = super()._get_per_token_logps_and_entropies(
                model,
                input_ids,
                attention_mask,
                logits_to_keep,
                batch_size,
                compute_entropy,
                compute_aux_loss,
                **extras,
            )
        else:
            if inputs is not None and self.obstacles.skipping is None:
                wanted = wanted & (inputs["advantages"].reshape(len(wanted), -1) != 0).any(1, keepdim=True)
            backbone, rows = bare(self.accelerator.unwrap_model(model)).base_model, batch_size or len(input_ids)
            with self.accelerator.autocast():
                chunks = zip(input_ids.split(rows), attention_mask.split(rows), wanted.split(rows), strict=True)
                parts = [packed_logps(model, backbone, *chunk) for chunk in chunks]
            logps = torch.cat([part[0] for part in parts])
            entropies = torch.cat([part[1] for part in parts if part[1] is not None]) if compute_entropy else None
            if inputs is not None and entropies is not None:
                logps, entropies = _fill_in(inputs, wanted, logps, entropies)
        if inputs is not None and "episodes" in inputs and "old_per_token_logps" not in inputs:
            self._check_logprobs(inputs, logps, wanted)
        return logps, entropies, aux_loss

    def _check_logprobs(self, batch: Batch, logps: Tensor, computed: Tensor) -> None:
        sampled = _loss_mask(batch)
        if not self._sampled_by_us():
            self.checks.not_checked("another sampler, whose log-probabilities may be absent or truncated", sampled)
        elif int(batch["sampled_at_step"]) != self.state.global_step:
            self.checks.not_checked("the weights have moved since sampling", sampled)
        elif self.model.training and dropout_is_on(self.model):
            self.checks.not_checked("dropout is on", sampled)
        else:
            self.checks.not_checked("no advantage, so no forward pass", sampled & ~computed)
            self.checks.check_logprobs(batch["episodes"], logps, computed, is_full_precision(self.model, self.args))


def _exact(value: Any) -> Any:
    """A mask's entry as an int if it is one, so that 0.5 is refused and not rounded."""
    return int(value) if int(value) == value else float(value)


def _as_trained(score: float, given: Score) -> Score:
    """An environment's own score keeps its precision, where TRL's float32 is just its rounding."""
    if math.isnan(score):
        return None
    return given if given is not None and np.float32(given) == score else score


def _guard(name: str, grader: Any, faults: list[VouchError]) -> Any:
    """A fault goes into `faults`, and is raised on every rank after TRL has gathered the placeholder scores."""

    def call(**keywords: Any) -> list[Score]:
        try:
            return guarded(name, grader)(**keywords)
        except VouchError as fault:
            faults.append(fault)
            return [0.0] * len(keywords["completions"])

    async def call_async(**keywords: Any) -> list[Score]:
        try:
            return await guarded_async(name, grader)(**keywords)
        except VouchError as fault:
            faults.append(fault)
            return [0.0] * len(keywords["completions"])

    return grader if isinstance(grader, nn.Module) else call_async if is_async_callable(grader) else call


def _raise_first(faults: list[VouchError]) -> None:
    if faults:
        raise faults[0]


def _loss_mask(batch: Batch) -> Tensor:
    mask: Tensor = batch["completion_mask"] * batch.get("tool_mask", 1)
    return mask.bool()


def _fill_in(inputs: Batch, computed: Tensor, logps: Tensor, entropies: Tensor) -> tuple[Tensor, Tensor]:
    """Constants for the tokens that had no forward pass, such that TRL's ratios and metrics keep their meaning."""
    for name in ("old_per_token_logps", "sampling_per_token_logps", "ref_per_token_logps"):
        if name in inputs:
            logps = torch.where(computed, logps, inputs[name].nan_to_num())
            break
    skipped = _loss_mask(inputs) & ~computed
    if skipped.any():
        known = per_token([e.entropies for e in inputs.get("episodes", [])] or [None] * len(logps), logps)
        typical = entropies.detach()[computed].mean()  # NaN if nothing was computed, which TRL leaves out of its logs
        entropies = torch.where(skipped, torch.where(known.isnan(), typical, known), entropies)
    return logps, entropies
