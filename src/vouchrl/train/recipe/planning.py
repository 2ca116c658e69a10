"""From a recipe to all that a run needs, checked without loading any weights."""

import copy
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, set_seed
from transformers.integrations import is_deepspeed_zero3_enabled
from trl.trainer.utils import create_model_from_path

from vouchrl.core.errors import CheckFailed, InputError, described, one_line
from vouchrl.core.secrets import blanked
from vouchrl.envs.data import TABLE_READER
from vouchrl.evidence.canonical import plain
from vouchrl.gym.rules import RULES_VERSION
from vouchrl.runs.layout import PLAN_FORMAT, checkpoint_steps
from vouchrl.runs.plans import Plan, closes_turns_twice, read_plan, table_reader
from vouchrl.train import ranks
from vouchrl.train.fast.paths import FastPaths, turned_off
from vouchrl.train.models import context_of, generation_settings, is_sharded
from vouchrl.train.recipe.data_tasks import DataTasks
from vouchrl.train.recipe.environment_trainer import environment_trainer
from vouchrl.train.recipe.graders import RecipeGraders
from vouchrl.train.recipe.pretrained import Pretrained, find_model
from vouchrl.train.recipe.schema import Recipe, Urls
from vouchrl.train.recipe.server_tasks import ServerTasks
from vouchrl.train.recipe.settings import grpo_config, lora_config
from vouchrl.train.recipe.tasks import RecipeTasks
from vouchrl.train.rollouts.chat import Chat
from vouchrl.train.trl.trainer import GRPOTrainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    model: Pretrained
    tasks: RecipeTasks
    args: Any
    lora: Any
    earlier: Plan | None
    """The plan of the run that is to go on."""

    def plan(self) -> dict[str, Any]:
        """The resolved settings, as JSON and without secrets."""
        settings = {**generation_settings(self.model.generation_config), **(self.args.generation_kwargs or {})}
        adapter, off = self.lora or self.model.adapter_config, turned_off(self.recipe.fast_paths)
        plan = {
            "format": PLAN_FORMAT,
            "model": {
                "source": self.model.source,
                "adapter": self.model.adapter,
                "revision": (self.args.model_init_kwargs or {}).get("revision"),
                "type": self.model.config.model_type,
            },
            "env": self.tasks.describe(),
            "opening": self.tasks.opening(),
            "lora": self.lora and self.lora.to_dict(),
            "grpo": self.args.to_dict(),
            "probe": self.recipe.probe and self.recipe.probe.model_dump(),
            "sampling": self.recipe.sampling.model_dump(),
            "watch": self.recipe.watch.model_dump(),
            "world_size": self.args.world_size,
            "device": self.args.device.type,
            "fast_paths": FastPaths.of(self.model.config, self.args, adapter, settings, off).as_json(),
        }
        return dict(blanked(plain(plan)))

    def trainer(self) -> GRPOTrainer:
        """Load the weights."""
        options = {"trust_remote_code": self.args.trust_remote_code, **(self.args.model_init_kwargs or {})}
        if self.args.world_size > 1 or is_sharded(self.args):
            options["device_map"] = None
        args = copy.copy(self.args)
        set_seed(args.seed)
        try:
            model = create_model_from_path(self.model.source, **options)
            if self.model.adapter is not None:
                model = PeftModel.from_pretrained(model, self.model.adapter, is_trainable=True)
        except Exception as error:  # a damaged file shows as whatever its reader raises
            raise InputError(f"model {self.recipe.model!r} does not load: {described(error)}") from error
        if args.beta == 0 or self.lora or self.model.adapter:
            args.model_init_kwargs = None  # TRL reads them only to load a reference model, and warns otherwise
        try:
            parts = {"processing_class": self.model.tokenizer, "peft_config": copy.deepcopy(self.lora)}
            trainer = environment_trainer(model, self.tasks.environment, self.tasks.context, args, **parts)
        except (ValueError, ImportError, NotImplementedError, RuntimeError) as error:
            raise InputError(f"TRL refuses these settings: {one_line(error)}") from error
        rollouts = trainer.env_rollouts
        assert rollouts is not None
        rollouts.chat.closes_twice = self.earlier is not None and closes_turns_twice(self.earlier)
        if trainer.engine and _follows_engine(self.earlier):  # only now is a server's own limit known
            self.tasks.context = rollouts.context = min(rollouts.context, trainer.engine.context)
        trainer.args.model_init_kwargs = self.args.model_init_kwargs  # so that the plan has them
        trainer.run_tasks, trainer.adapter_source = self.tasks, self.model.adapter
        trainer.set_fast_paths(**self.recipe.fast_paths)
        return trainer


@contextmanager
def prepared(
    recipe: Recipe, folder: Path, out: Path, gym_url: Urls | None, *, training: bool, checkpoint: Path | None = None
) -> Iterator[Setup]:
    """Check `recipe`, whose paths are relative to `folder`. Its environment stays open until the block ends."""
    args, lora = grpo_config(recipe, str(out)), lora_config(recipe)
    turned_off(recipe.fast_paths)  # a misspelt name is refused before anything is opened
    earlier = _earlier_plan(out if checkpoint is None else checkpoint.parent)
    with ExitStack() as stack:
        # One node may lack a file that the others have, and then all must stop.
        setup = ranks.on_all_ranks(lambda: _set_up(recipe, folder, args, lora, gym_url, stack, earlier, training))
        setup.tasks.check(args.generation_batch_size // args.num_generations if training else 0)
        if training and args.eval_steps and not setup.tasks.environment.held_out_tasks:
            log.warning("grpo.eval_steps has no held-out tasks to score; set env.eval_data or env.eval_episodes")
        yield setup


def _earlier_plan(run: Path) -> Plan | None:
    """The plan of `run`, if it has a checkpoint to go on from."""
    with suppress(CheckFailed):
        if checkpoint_steps(run):
            return read_plan(run)
    return None


def _follows_engine(earlier: Plan | None) -> bool:
    """A run that began before version 4 of the plan is bound to a context that ignores vLLM's limit."""
    return earlier is None or earlier["format"] >= 4


def _set_up(
    recipe: Recipe,
    folder: Path,
    args: Any,
    lora: Any,
    gym_url: Urls | None,
    stack: ExitStack,
    earlier: Plan | None,
    training: bool,
) -> Setup:
    revision = (args.model_init_kwargs or {}).get("revision")
    model = find_model(recipe.model, folder, revision, args.trust_remote_code)
    if model.adapter is not None and lora is not None:
        log.warning("the model is an adapter already, so training continues it and [lora] is not used")
        lora = None
    if lora is not None:
        lora.revision = revision
    if not is_deepspeed_zero3_enabled():  # it shards each model as it is built, which needs real weights
        _check_architecture(recipe.model, model, lora, args.trust_remote_code)
    is_colocated = args.use_vllm and args.vllm_mode == "colocate" and _follows_engine(earlier)
    limits = [context_of(model.config), recipe.env.max_context, is_colocated and args.vllm_max_model_length]
    reader = TABLE_READER if earlier is None else table_reader(earlier)
    chat = Chat(model.tokenizer, [], args.chat_template_kwargs or {})
    given = (recipe.env, chat, min(filter(None, limits)), RecipeGraders(recipe.env, folder, stack, training), folder)
    version = RULES_VERSION if earlier is None else earlier["env"].get("rules_version", 1)
    tasks = ServerTasks(*given, stack, gym_url, version) if recipe.env.has_server else DataTasks(*given, reader)
    args.reward_weights = tasks.weights(args.reward_weights)
    tasks.set_sampling(recipe.sampling)
    if tasks.environment.conversational and not model.tokenizer.chat_template:
        log.warning("the model has no chat template, so messages are written as 'role: text' lines")
    return Setup(recipe, model, tasks, args, lora, earlier)


def _check_architecture(name: str, model: Pretrained, lora: Any, trust_remote_code: bool) -> None:
    """Build the model without memory for its weights, to see that it is a language model and takes the adapter."""
    with torch.device("meta"):
        try:
            shell = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), trust_remote_code=trust_remote_code)
        except ValueError as error:
            raise InputError(f"model {name!r} is a {model.config.model_type}, which does not generate text") from error
        try:
            if lora is not None:
                probe = copy.deepcopy(lora)
                probe.init_lora_weights, probe.revision = True, None  # other initialisers read the weights
                get_peft_model(shell, probe)
        except (ValueError, TypeError) as error:
            raise InputError(f"[lora] {one_line(error)}") from error
