"""One step of our trainer on a tiny model of any causal type, beside stock TRL's on the same episodes."""

import families
import sealed
import trl
import twins

PROMPTS = ["a short one", "a prompt that is a good deal longer", "a short prompt, though"]
SETTINGS = {"max_steps": 1, "per_device_train_batch_size": 12, "max_completion_length": 8, "max_grad_norm": 0.0}


def reward(prompts, completion_ids, **_):
    """The group of the second prompt has no signal."""
    return [
        1.0 if prompt == PROMPTS[1] else sum(ids) % 97 / 97 for prompt, ids in zip(prompts, completion_ids, strict=True)
    ]


def stock(model_type, rollout=None, **settings):
    trainer = twins.build(
        trl.GRPOTrainer, families.folder(model_type), reward, PROMPTS, None, rollout, **SETTINGS | settings
    )
    trainer.train()
    return trainer.watch.gradients[0]


def measured(model_type, out, **settings):
    """Our trainer after a step, and its gradient's distance from stock's."""
    ours = sealed.train(out, reward, families.folder(model_type), PROMPTS, **SETTINGS | settings)
    tokens = {name: [getattr(e, name) for e in ours.episodes] for name in ("prompt_ids", "completion_ids")}
    expected = stock(model_type, lambda prompts, trainer: {**tokens, "logprobs": None}, **settings)
    return ours, twins.distance(ours.watch.gradients[0], expected)


def tier(trainer):
    paths = trainer.fast_paths
    if not (paths.sampler.enabled and paths.skipping.enabled):
        return "neither"
    return "tree" if paths.packed_loss.enabled else "general"
