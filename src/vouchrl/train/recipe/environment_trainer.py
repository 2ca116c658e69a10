"""Building a trainer whose episodes and scores come from an `Environment`."""

import math
from typing import Any

from datasets import Dataset

from vouchrl.core.curriculum import Curriculum
from vouchrl.core.episode import Environment
from vouchrl.train.rollouts.chat import Chat
from vouchrl.train.rollouts.episodes import Rollouts
from vouchrl.train.trl.trainer import GRPOTrainer


def environment_trainer(model: Any, environment: Environment, context: int, args: Any, **kwargs: Any) -> GRPOTrainer:
    """`kwargs` are TRL's, and must include the tokenizer as `processing_class`."""
    tokenizer, groups = kwargs["processing_class"], args.generation_batch_size // args.num_generations
    micro_steps = max(args.max_steps, 1) * args.gradient_accumulation_steps
    count = environment.training_tasks or groups * math.ceil(micro_steps / args.steps_per_generation)
    # TRL's data set holds task numbers. It reads the first prompt, to learn whether an end of turn ends a completion.
    blank = [{"role": "user", "content": ""}] if environment.conversational and tokenizer.chat_template else ""
    rows = Dataset.from_dict({"prompt": [blank] * count, "task": range(count)})
    # TRL wants as many reward functions as there are reward weights. They are never called.
    trainer = GRPOTrainer(model, [lambda **_: []] * len(environment.reward_names), args, rows, **kwargs)
    trainer.reward_func_names = list(environment.reward_names)
    chat = Chat(tokenizer, trainer.eos_token_ids, trainer.chat_template_kwargs)
    limit = (args.generation_kwargs or {}).get("max_new_tokens", args.max_completion_length) or context
    curriculum = Curriculum(list(environment.scenarios)) if environment.scenarios else None
    trainer.env_rollouts = Rollouts(environment, chat, limit, context, args.seed, curriculum)
    return trainer
