"""A batch from an `Environment`. Its finished episodes go straight to the loss, and TRL's metrics are logged for it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from trl.models.utils import disable_gradient_checkpointing
from trl.trainer.utils import nanstd, use_adapter

from vouchrl.core.episode import Episode
from vouchrl.core.secrets import scrubbed_result
from vouchrl.evidence.canonical import plain
from vouchrl.grading.keywords import as_completion
from vouchrl.train import ranks
from vouchrl.train.loss.advantages import advantages_of, weighted_sum
from vouchrl.train.loss.batch import Batch, Padding, batch_of, tokens_of


def environment_batch(trainer: Any, first: list[Episode], tasks: list[int]) -> tuple[Batch, bool]:
    """Play `first` on `tasks`. Returns the batch to train on, and whether the sampler's log-probabilities are exact."""
    rollouts = trainer.env_rollouts
    padding = Padding(trainer.args, trainer._tokenizer.pad_token_id, trainer.eos_token_ids)

    def in_first_round(hook: Callable[..., None]) -> Callable[..., None]:
        return lambda *args, **kwargs: hook(*args, **kwargs) if len(rollouts.rounds) == 1 else None

    hooks = {
        "log_extra": in_first_round(trainer._log_completion_extra),
        "log_metric": in_first_round(trainer._log_metric),
    }
    rollouts.environment.set_trainer_state(trainer.state_for_graders(), hooks)
    episodes = rollouts.play_batch(first, tasks, sampler := trainer.new_sampler(), trainer.args)
    is_exact = sampler.is_exact
    del sampler  # this frees its cache before the forward passes that follow

    scores, advantages, spread = _scored(trainer, episodes)
    for episode, advantage in zip(episodes, advantages[ranks.rank() * len(episodes) :].tolist(), strict=False):
        episode.advantage = advantage

    batch = batch_of(episodes, padding, sum(ranks.all_gather(padding.trained_tokens(episodes))))
    if not is_exact and all(episode.logprobs for episode in episodes):  # for TRL's corrections for vLLM
        batch["sampling_per_token_logps"] = padding([episode.logprobs for episode in episodes])
    trainer.path_choice.qualify_loss(batch)
    batch.update(logps_when_sampled(trainer, batch))
    batch["episodes"] = episodes
    if len(rollouts.rounds) > 1:  # replacing groups selects them by their rewards, so the first round is logged
        scores, advantages, spread = _scored(trainer, first)
    _log_lengths(trainer, first, padding)
    _log_scores(trainer, scores, spread)
    _log_table(trainer, first, scores, advantages)
    _log_schedule(trainer, episodes)
    return batch, is_exact


def _scored(trainer: Any, episodes: list[Episode]) -> tuple[Tensor, Tensor, Tensor]:
    """The scores of all ranks' episodes, their advantages, and the spread that each is measured by."""
    names = trainer.reward_func_names
    own = [[math.nan if (score := e.scores[name]) is None else score for name in names] for e in episodes]
    scores = torch.tensor(ranks.concatenated(own), dtype=torch.float32, device=trainer.args.device)
    return scores, *advantages_of(scores, trainer.reward_weights.to(scores.device), trainer.args)


def logps_of(trainer: Any, model: Any, batch: Batch) -> Any:
    """`model`'s log-probability of each completion token."""
    width, size = batch["completion_ids"].shape[1], trainer.args.per_device_train_batch_size
    masks = batch.get("sampling_mask")
    return trainer._get_per_token_logps_and_entropies(model, *tokens_of(batch), width, size, sampling_mask=masks)[0]


@torch.no_grad()
def logps_when_sampled(trainer: Any, batch: Batch) -> Any:
    """The keys that TRL adds to a new batch: the policy's log-probabilities if it will move, and the reference's."""
    args, logps = trainer.args, {}
    with disable_gradient_checkpointing(trainer.model, args.gradient_checkpointing_kwargs):
        if args.gradient_accumulation_steps % (args.steps_per_generation * args.num_iterations):
            logps["old_per_token_logps"] = logps_of(trainer, trainer.model, batch)
        if trainer.ref_model is not None:
            logps["ref_per_token_logps"] = logps_of(trainer, trainer.ref_model, batch)
        elif args.beta:
            model = trainer.accelerator.unwrap_model(trainer.model)
            with use_adapter(model, "ref" if "ref" in model.peft_config else None):
                logps["ref_per_token_logps"] = logps_of(trainer, trainer.model, batch)
    return logps


def _log_lengths(trainer: Any, episodes: list[Episode], padding: Padding) -> None:
    counts = ranks.concatenated([(sum(e.mask), padding.is_truncated(e)) for e in episodes])
    metrics, (lengths, clipped) = trainer._metrics["train"], torch.tensor(counts, dtype=torch.float32).T
    played = sum(len(e.prompt_ids) + sum(e.mask) for own in trainer.env_rollouts.rounds for e in own)
    trainer.state.num_input_tokens_seen += sum(ranks.all_gather(played))
    metrics["num_tokens"] = [trainer.state.num_input_tokens_seen]
    metrics["completions/clipped_ratio"].append(clipped.mean().item())
    terminated = torch.zeros(1) if clipped.all() else lengths[clipped == 0]
    for how in ("mean", "min", "max"):
        metrics[f"completions/{how}_length"].append(getattr(lengths, how)().item())
        metrics[f"completions/{how}_terminated_length"].append(getattr(terminated, how)().item())


def _log_scores(trainer: Any, scores: Tensor, spread: Tensor) -> None:
    metrics, rewards = trainer._metrics["train"], weighted_sum(scores, trainer.reward_weights.to(scores.device))
    for name, column in zip(trainer.reward_func_names, scores.T, strict=True):
        metrics[f"rewards/{name}/mean"].append(column.nanmean().item())
        metrics[f"rewards/{name}/std"].append(nanstd(column).item())
    metrics["reward"].append(rewards.nanmean().item())
    metrics["reward_std"].append(nanstd(rewards).item())
    metrics["frac_reward_zero_std"].append(spread.isclose(torch.zeros_like(spread)).float().mean().item())
    logged = ranks.all_gather(dict(trainer._pending_metrics))
    for name in sorted(set().union(*logged)):
        values = [value for own in logged for value in own.get(name, [])]
        metrics[name].append(float(sum(values) / len(values)))
    trainer._pending_metrics.clear()


def _log_schedule(trainer: Any, trained: list[Episode]) -> None:
    metrics, rollouts, size = trainer._metrics["train"], trainer.env_rollouts, trainer.args.num_generations
    if rollouts.schedule.refill:
        added = sum(ranks.all_gather(sum(map(len, rollouts.rounds[1:]))))
        metrics["sampling/added_groups"].append(added / size)
        groups = ranks.concatenated([episode.group for episode in trained if episode.advantage])
        metrics["sampling/trained_groups_with_signal"].append(len(set(groups)))
    if rollouts.schedule.rest:
        metrics["sampling/resting_share"].append(rollouts.schedule.resting_share)


def _log_table(trainer: Any, episodes: list[Episode], scores: Tensor, advantages: Tensor) -> None:
    """Fill the table that `log_completions` shows."""
    if trainer.log_completions:
        texts = {
            "prompt": [e.prompt for e in episodes],
            "completion": [as_completion(e.prompt, e.messages) for e in episodes],
        }
        parts, table = ranks.all_gather(scrubbed_result(plain([texts, trainer._pending_extra_logs]))), trainer._logs
        for own, extra in parts:
            table["prompt"] += own["prompt"]
            table["completion"] += own["completion"]
            for column in sorted({column for _, other in parts for column in other}):
                table["extra"][column] += extra.get(column, [None] * len(episodes))
        for name, column in zip(trainer.reward_func_names, scores.T, strict=True):
            table["rewards"][name] += column.tolist()
        table["advantages"] += advantages.tolist()
    trainer._pending_extra_logs.clear()
