"""A run from start to end, and scoring a model without training it."""

import functools
import itertools
import logging
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, ProgressCallback

from vouchrl.evidence.record import REPORT
from vouchrl.runs.alarms import read_alarms, read_curve
from vouchrl.runs.checkpoints import as_sealed
from vouchrl.runs.held_out import summary
from vouchrl.runs.layout import checkpoint_name, checkpoint_steps
from vouchrl.runs.ledger import has_signal
from vouchrl.runs.plans import read_plan
from vouchrl.train import ranks
from vouchrl.train.allocator import keep_freed_memory
from vouchrl.train.progress import ProgressBar
from vouchrl.train.recipe.fabric_check import probed
from vouchrl.train.recipe.planning import Setup, prepared
from vouchrl.train.recipe.preflight import audited
from vouchrl.train.recipe.pretrained import model_folder
from vouchrl.train.recipe.schema import Recipe, Urls
from vouchrl.train.rollouts.held_out import Scored, evaluate_constants, evaluate_model
from vouchrl.train.rollouts.pass_at import pass_at, sampled_rewards
from vouchrl.train.sealed_model import checkpoint_fault

log = logging.getLogger(__name__)


def train(setup: Setup, checkpoint: Path | None, no_audit: bool, **options: Any) -> dict[str, Any]:
    """`options` are the keywords of the trainer's `train`."""
    if setup.args.device.type == "cpu":
        keep_freed_memory()
    out = Path(setup.args.output_dir)
    if "num_generations_eval" in setup.recipe.grpo:
        log.warning("a run scores held-out tasks greedily; grpo.num_generations_eval is for `vouchrl eval` alone")
    audit = None if no_audit else functools.cache(lambda: audited(setup))
    if audit and checkpoint is None and not checkpoint_steps(out) and setup.args.world_size == 1:
        audit()  # it is sure to be asked for, so before any weights are loaded
    with tempfile.TemporaryDirectory() as scratch:
        probe = None if setup.recipe.probe is None else probed(setup.recipe.probe, out, Path(scratch))
        trainer = setup.trainer()
        trainer.audit, trainer.probe = audit, probe
        trainer.remove_callback(PrinterCallback)
        trainer.remove_callback(ProgressCallback)
        with closing(ProgressBar(trainer)) as bar:
            if trainer.accelerator.is_main_process:
                trainer.add_callback(bar)
            trainer.train(checkpoint, watch=setup.recipe.watch.model_dump(), **options)
    step, plan, scores = trainer.state.global_step, read_plan(out), trainer.outcome["eval"]
    return {
        **trainer.outcome,
        **({"verdict": "fail"} if trainer.run_session.is_alarmed else {}),
        "eval": scores | ({"curve": read_curve(out)} if setup.args.eval_steps else {}),
        "alarms": read_alarms(out),
        "has_signal": ranks.on_main_rank(lambda: has_signal(out, plan)),
        "reward_is_unbiased": not setup.recipe.sampling.rest,
        "parent": plan.get("parent"),
        "audit": plan["audit"],
        "out": str(out),
        "checkpoint": str(out / checkpoint_name(step)),
        "report": str(out / REPORT) if (out / REPORT).exists() else None,
        "step": step,
        "fast_paths": trainer.fast_paths.as_json(),
    }


def evaluate(
    recipe: Recipe, folder: Path, gym_url: Urls | None, samples: int | None = None, solved_at: float | None = None
) -> dict[str, Any]:
    """Score the recipe's model. Of its settings only those that shape a reply or its reward are used."""
    kept = {
        "bf16", "chat_template_kwargs", "fp16", "generation_batch_size", "generation_kwargs",
        "gradient_accumulation_steps", "hub_token", "max_completion_length", "model_init_kwargs", "num_generations",
        "per_device_train_batch_size", "repetition_penalty", "reward_weights", "seed", "steps_per_generation",
        "trust_remote_code", "use_cpu", *(("min_p", "temperature", "top_k", "top_p") if samples else ()),
    }  # fmt: skip
    changes = {"lora": None, "grpo": {k: v for k, v in recipe.grpo.items() if k in kept}}
    stored = model_folder(recipe.model, folder)
    if fault := ranks.on_main_rank(lambda: checkpoint_fault(stored)):
        log.warning("the model is not the one that its run sealed: %s", fault)
    with tempfile.TemporaryDirectory() as scratch, as_sealed(stored) as sealed, ExitStack() as stack:
        recipe = recipe.model_copy(update=changes if sealed == stored else changes | {"model": str(sealed)})
        setup = stack.enter_context(prepared(recipe, folder, Path(scratch), gym_url, training=False))
        if not (is_held_out := bool(setup.tasks.environment.held_out_tasks)):
            setup.tasks.hold_out_training_tasks()
        trainer = setup.trainer()
        model, constant = evaluate_model(trainer, warn=True), evaluate_constants(trainer)
        seen = ranks.on_main_rank(
            lambda: setup.tasks.count_seen({"model": model.rows, "constant": constant.rows}, None)
        )
        sampled = sampled_rewards(trainer, samples) if samples else []
        rewards = [*(row["reward"] for row in [*model.rows, *constant.rows]), *itertools.chain(*sampled)]
        within = ranks.on_main_rank(lambda: setup.tasks.reward_range(trainer, rewards, must_know_top=bool(samples)))

        def figures(score: Scored) -> dict[str, Any]:
            return score.figures | (summary(score.rows, trainer.reward_func_names, within) if score.rows else {})

        least = within[1] if solved_at is None else solved_at
        return {
            **figures(model),
            **({"samples": samples, "solved_at": least, "pass_at": pass_at(sampled, least)} if samples else {}),
            "model": (setup.model.adapter or setup.model.source) if sealed == stored else str(stored),
            "held_out": is_held_out and not seen,
            "trained_on": seen,
            "constant": figures(constant),
        }
