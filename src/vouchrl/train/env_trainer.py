"""The trainer behind a recipe: its rollouts and rewards come from an `Environment`."""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from datasets import Dataset
from transformers import set_seed

from vouchrl.core.curriculum import Curriculum
from vouchrl.core.episode import Environment, Episode, Score
from vouchrl.core.seeds import training_seed
from vouchrl.envs.data import DataEnvironment
from vouchrl.grading.keywords import trainer_state
from vouchrl.gym.remote import RemoteEnvironment
from vouchrl.train import ranks
from vouchrl.train.chat import Chat
from vouchrl.train.fast.sampler import Sample
from vouchrl.train.hooks import changed
from vouchrl.train.lockstep import in_lockstep
from vouchrl.train.models import is_sharded
from vouchrl.train.policy import ChatPolicy, Generate
from vouchrl.train.trainer import GRPOTrainer

log = logging.getLogger(__name__)


class EnvironmentTrainer(GRPOTrainer):
    """TRL's data set holds only task numbers here. Episodes are played first, and then handed to TRL as rollouts."""

    def __init__(self, model: Any, environment: Environment, *, context: int, args: Any, **kwargs: Any) -> None:
        self.environment, self.context = environment, context
        groups = args.generation_batch_size // args.num_generations
        steps = max(args.max_steps, 1) * args.gradient_accumulation_steps
        count = environment.training_tasks or groups * math.ceil(steps / args.steps_per_generation)
        # TRL looks at the first prompt, to learn whether the template's end of turn also ends a completion.
        has_template = environment.conversational and kwargs["processing_class"].chat_template
        blank = [{"role": "user", "content": ""}] if has_template else ""
        rows = Dataset.from_dict({"prompt": [blank] * count, "task": range(count)})
        super().__init__(model, [self._reader(name) for name in environment.reward_names], args, rows, **kwargs)
        self.rollout_func = self._hand_over
        if isinstance(environment, RemoteEnvironment) and environment.rules.curriculum:
            self.curriculum = Curriculum(environment.rules.curriculum)
        self.chat = Chat(self._tokenizer, self.eos_token_ids, self.chat_template_kwargs)

    def policy(self, generate: Generate) -> ChatPolicy:
        limit = (self.args.generation_kwargs or {}).get("max_new_tokens", self.max_completion_length)
        return ChatPolicy(self.chat, generate, limit or self.context, self.context)

    def play(self, episodes: Sequence[Episode], generate: Generate) -> None:
        """Every rank calls it, each with its own episodes or none."""

        def play(generate: Generate) -> None:
            if episodes:
                self.environment.play(episodes, self.policy(generate))

        if ranks.size() > 1 and (self.use_vllm or is_sharded(self.args)):
            ranks.together(lambda: in_lockstep(play, generate, self.eos_token_ids[0]))
        else:
            ranks.together(lambda: play(generate))

    def generator(self, greedy: bool = False) -> Generate:
        """Sampling from the weights as they are now."""
        if self._sampled_by_us():
            return self._new_sampler(**({"do_sample": False} if greedy else {})).sample
        return lambda contexts, seeds, limits: self._generate_with_trl(contexts, seeds, limits, greedy)

    def brief_graders(self, logging: bool) -> None:
        """Give graders the trainer's state and, if `logging`, its log hooks."""
        if not isinstance(self.environment, DataEnvironment):
            return
        known = dict(vars(self.state))
        if not self.state.max_steps:  # the loop has not filled it in yet, and a grader may divide by the run's length
            known = {name: known[name] for name in ("is_local_process_zero", "is_world_process_zero")}
            known |= {"max_steps": self.args.max_steps} if self.args.max_steps > 0 else {}
        self.environment.trainer_state = trainer_state(**known)
        hooks = {"log_extra": self._log_completion_extra, "log_metric": self._log_metric}
        self.environment.log_hooks = hooks if logging else {}

    def _sampled_by_us(self) -> bool:
        return self.obstacles.sampler is None

    def _play(self, inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for episode, row in zip(self._rollout, inputs, strict=True):
            endless = self.environment.training_tasks is None
            episode.task = training_seed(self.args.seed, episode.batch, episode.group) if endless else row["task"]
            episode.scenario = self.curriculum.current if self.curriculum else None
        self.brief_graders(logging=True)
        self.play(self._rollout, self.generator())
        if isinstance(self.environment, RemoteEnvironment) and ranks.size() > 1:  # a group may span ranks
            paid = ranks.everyones(self.environment.paid_groups(self._rollout))
            self.environment.settle_unpaid(self._rollout, set().union(*paid))
        if self.curriculum is not None:
            self._advance(self.curriculum)
        return [{"prompt": episode.prompt} for episode in self._rollout]

    def _advance(self, curriculum: Curriculum) -> None:
        played = curriculum.current
        for total in itertools.chain(*ranks.everyones([episode.scores["env"] for episode in self._rollout])):
            if total is not None:
                curriculum.add(played, total)
        if curriculum.current != played and self.accelerator.is_main_process:
            log.info("the curriculum moves on to %s", curriculum.current)

    def _hand_over(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        episodes = self._rollout
        return {
            "prompt_ids": [episode.prompt_ids for episode in episodes],
            "completion_ids": [episode.completion_ids for episode in episodes],
            "env_mask": [episode.mask for episode in episodes],
            "logprobs": [e.logprobs for e in episodes] if all(e.logprobs for e in episodes) else None,
        }

    def _reader(self, name: str) -> Callable[..., list[Score]]:
        def read(**_: Any) -> list[Score]:
            return [episode.scores[name] for episode in self._rollout]

        read.__name__ = name
        return read

    def _record_rollout(self, prompts: list[Any], output: tuple[Any, ...]) -> None:
        """The episodes are whole already. TRL gets their turns for its logs, in place of its decoding of them."""
        if self.environment.conversational:
            output[3][:] = [episode.messages for episode in self._rollout]

    def _generate_with_trl(
        self, contexts: Sequence[list[int]], seeds: Sequence[int], limits: Sequence[int], greedy: bool
    ) -> list[Sample]:
        set_seed(seeds[0] % 2**32)
        with self._decoding_with(max(limits), greedy), torch.no_grad():
            tokens, logprobs, _ = self._generate_single_turn(list(contexts), None, {}, 1)
        figures = logprobs or [[]] * len(tokens)
        return [Sample(ids[:limit], lps[:limit]) for ids, lps, limit in zip(tokens, figures, limits, strict=True)]

    def _decoding_with(self, limit: int, greedy: bool) -> AbstractContextManager[None]:
        owner: Any
        changes: dict[str, Any]
        if self.use_vllm:
            owner, changes = self.vllm_generation, {"max_completion_length": limit}
            changes |= {"temperature": 0.0} if greedy else {}
        else:
            owner, changes = self.generation_config, {"max_new_tokens": limit}
            changes |= {"do_sample": False} if greedy else {}
        return changed(owner, **changes)
