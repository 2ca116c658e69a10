"""The one subclass of TRL's trainer. It overrides private methods, and hands their work to plain parts."""

import contextlib
import copy
import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import trl
from torch import Tensor, nn
from transformers.trainer_utils import has_length
from trl.extras.profiling import profiling_context

from vouchrl.core.episode import Episode
from vouchrl.core.errors import CheckFailed, InputError
from vouchrl.core.secrets import blanked, is_secret_name
from vouchrl.core.seeds import derive_seed
from vouchrl.core.text import StrPath
from vouchrl.evidence.files import share_like_folder
from vouchrl.evidence.record import Record
from vouchrl.grading.keywords import trainer_state
from vouchrl.grading.scores import distinct_names
from vouchrl.runs.alarms import Alarm
from vouchrl.runs.checkpoints import as_sealed
from vouchrl.runs.layout import checkpoint_name
from vouchrl.runs.parents import parent_of
from vouchrl.runs.plans import read_plan
from vouchrl.train import checkpoint_weights, ranks
from vouchrl.train.digests import trained_digest
from vouchrl.train.fast.choice import PathChoice
from vouchrl.train.fast.paths import FastPaths, turned_off
from vouchrl.train.loss.batch import Batch, loss_mask, micro_batches, signal_mask
from vouchrl.train.loss.checks import Checks, CollapseWatch
from vouchrl.train.loss.packed import fill_in_skipped
from vouchrl.train.models import bare, context_of, generation_settings, is_sharded
from vouchrl.train.quantised import keep_layout, quantisation_of
from vouchrl.train.rollouts.episodes import Rollouts, new_episodes
from vouchrl.train.samplers.decoding import Decoding
from vouchrl.train.samplers.deferred import Deferred
from vouchrl.train.samplers.protocol import Request, Sampler
from vouchrl.train.sampling_changes import SamplingChanges
from vouchrl.train.saved_state import SavedState, has_reference, load_reference
from vouchrl.train.script_tasks import ScriptTasks
from vouchrl.train.session import Resume, Session
from vouchrl.train.task_source import TaskSource
from vouchrl.train.trl.callback import SessionCallback
from vouchrl.train.trl.engine_watch import EngineWatch
from vouchrl.train.trl.environment_batch import environment_batch
from vouchrl.train.trl.fast_logps import fast_logps
from vouchrl.train.trl.internals import patched
from vouchrl.train.trl.last_step import seal_last_step
from vouchrl.train.trl.samplers import TransformersSampler
from vouchrl.train.trl.script_rollout import ScriptRollout, guarded_scores
from vouchrl.train.trl.vllm import Engine, VllmSampler
from vouchrl.train.wandb_runs import wandb_run_ids
from vouchrl.watch.settings import WatchSettings

log = logging.getLogger(__name__)


def _then_sign_again(name: str) -> Any:
    """The inherited method `name`, followed by a new signature over the files that it has written."""

    def method(self: "GRPOTrainer", *args: Any, **kwargs: Any) -> None:
        getattr(super(GRPOTrainer, self), name)(*args, **kwargs)
        self.run_session.sign_again()
        self.record = self.run_session.record

    return functools.wraps(getattr(trl.GRPOTrainer, name))(method)


class GRPOTrainer(trl.GRPOTrainer):
    """A drop-in for `trl.GRPOTrainer`, whose `output_dir` becomes a run that can be resumed exactly and verified.

    Attributes:
        fast_paths: for each fast path, whether it is `enabled`, and if not the `reason`.
        checks: what the steps so far have checked, and what they could not.
        episodes: this rank's part of the newest training batch.
        micro_batches: the episodes of each micro-batch of the current optimiser step.
        audit: gives the result of the reward's audit. It is called when a run starts, and not when one resumes.
        probe: the record of a probe of the fabric, to keep in the run.
        store_data: whether a script's run keeps a copy of its data set, with which `verify` checks its tasks.
        adapter_source: the folder or Hub name of the adapter that the model was loaded with, if it was.
        outcome: the run's status, the digest of its weights and its checks, once `train` has returned.
        record: on rank 0, the run's signed record, once `train` has returned.
        alarms: on rank 0, the watch's alarms, once `train` has returned.
        env_rollouts: plays a recipe's episodes. It is None for a script, whose episodes TRL's own methods make.
    """

    audit: Callable[[], Mapping[str, Any]] | None = None
    probe: Path | None = None
    store_data = True
    adapter_source: str | None = None
    record: Record | None = None
    env_rollouts: Rollouts | None = None
    run_tasks: TaskSource = ScriptTasks()
    fast_paths: FastPaths
    optimizer: Any
    lr_scheduler: Any
    _buffered_inputs: Any
    # These pass a value from one override to another that TRL calls from within it.
    _rollout: ScriptRollout | None = None
    _loss_inputs: Batch | None = None
    _staging: Path | None = None
    _data_sampler: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.checks, self._collapse, self.run_session = Checks(), CollapseWatch(), Session(Path(self.args.output_dir))
        self.sampling_changes = SamplingChanges(self)
        self.outcome: dict[str, Any] = {}
        self.alarms: list[Alarm] = []
        self.episodes: list[Episode] = []
        self.micro_batches: list[list[Episode]] = []
        self._evaluation_batches, self._epoch_start = 0, (0, 0)
        self.loss_temperature = self.args.temperature  # TRL has built it into the model's head
        self._session_callback, self._has_trained = SessionCallback(self), False
        for model in filter(None, [self.model, self.ref_model]):
            keep_layout(model)
        self.engine = Engine(self.vllm_generation) if self.use_vllm else None
        self.engine_watch, self.path_choice = EngineWatch(self), PathChoice(self)
        self._choose_fast_paths()

    functools.update_wrapper(__init__, trl.GRPOTrainer.__init__, assigned=())  # so that it shows TRL's signature

    @property
    def obstacles(self) -> SimpleNamespace:
        """For each fast path, its `reason` in `fast_paths`."""
        return SimpleNamespace(**{name: path.reason for name, path in self.fast_paths._asdict().items()})

    def _send_telemetry(self) -> None:
        """TRL would report its use to the Hub here. vouchrl sends no telemetry."""

    # A training step. TRL's loop calls `_prepare_inputs` and `_compute_loss` for each micro-batch, and updates the
    # weights. `SessionCallback` then writes the step to the ledger.

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        """The next micro-batch, from a new generation batch if the last one is used up."""
        if not self.model.training:
            return super()._prepare_inputs(generation_batch)
        is_new = self._step % self._micro_steps_per_batch == 0 or not self._buffered_inputs
        if is_new and self.fast_paths.regrouping.enabled:
            with profiling_context(self, "_prepare_inputs"):
                batch = self._generate_and_score_completions(generation_batch)
                self._buffered_inputs = micro_batches(batch, self.args, self._step)
        elif is_new:
            super()._prepare_inputs(generation_batch)
        inputs = self._buffered_inputs[self._step % self.args.steps_per_generation]
        self._note_micro_batch(inputs, is_new)
        return inputs

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        self._choose_fast_paths()
        episodes = played = self._new_episodes(len(inputs))
        with self.path_choice.keeping_prompts():
            if self.env_rollouts is not None:
                batch, is_exact = environment_batch(self, episodes, [row["task"] for row in inputs])
                episodes, played = batch["episodes"], [episode for own in self.env_rollouts.rounds for episode in own]
            else:
                batch, is_exact = self._script_batch(episodes, inputs)
        batch["episodes"], batch["sampled_exactly"] = episodes, torch.tensor(is_exact)
        batch["sampled_at_step"] = torch.tensor(self.state.global_step)
        if self.engine is not None:
            self.engine_watch.add(batch)
        if "old_per_token_logps" in batch:
            self.checks.check_logprobs(batch, batch["old_per_token_logps"], loss_mask(batch), self)
        if self.model.training:
            self.episodes = episodes
            self.run_session.add_batch(played, self.sampling_changes.read(), is_exact)
            self._collapse.add(episodes)
        return batch

    def _compute_loss(self, model: nn.Module, inputs: Batch) -> Any:
        if "episodes" in inputs:
            self.checks.check_tokens(inputs, self.mask_truncated_completions)
        with patched(self, _loss_inputs=inputs), self.path_choice.prompts.in_use():
            return super()._compute_loss(model, inputs)

    # The parts of a step

    @property
    def _micro_steps_per_batch(self) -> int:
        return int(self.args.steps_per_generation * self.num_iterations)

    def _new_episodes(self, count: int) -> list[Episode]:
        if self.model.training:
            number = self._step // self._micro_steps_per_batch
            return new_episodes(derive_seed(self.args.seed, "train"), number, count, self.num_generations)
        number, self._evaluation_batches = self._evaluation_batches, self._evaluation_batches + 1
        return new_episodes(derive_seed(self.args.seed, "eval"), number, count, self.num_generations_eval)

    def _note_micro_batch(self, inputs: Batch, is_new: bool) -> None:
        # The ledger gets the advantages as they are trained on, after any subclass has changed them.
        for batch in self._buffered_inputs if is_new and "episodes" in inputs else []:
            for episode, advantage in zip(batch["episodes"], batch["advantages"].tolist(), strict=True):
                episode.advantage = advantage if isinstance(advantage, float) else None
        self.micro_batches.append(inputs.get("episodes", []))

    def _script_batch(self, episodes: list[Episode], rows: list[dict[str, Any]]) -> tuple[Batch, bool]:
        rollout = ScriptRollout(episodes, self._sampler_for if self.rollout_func is None else None)
        # Wrapped on the instance, so that it sees the scores after any subclass has shaped them.
        names = distinct_names(self.reward_func_names)
        record = functools.partial(rollout.record_scores, self._calculate_rewards, names)
        with patched(self, _rollout=rollout, _calculate_rewards=record):
            batch: Batch = super()._generate_and_score_completions(rows)
        if rollout.is_exact:
            batch.pop("sampling_per_token_logps", None)  # stock has none, and the off-policy mask would use them
        self.path_choice.qualify_loss(batch)
        return batch, rollout.is_exact

    def _generate(self, prompts: list[Any]) -> Any:
        # With a server, TRL's tool loop would take the model's own limit for the engine's.
        limit = {"max_position_embeddings": self.engine.context} if self.engine and self.engine.is_server else {}
        with patched(self.model.config.get_text_config(), **limit):
            output = super()._generate(prompts)
        if self._rollout is not None:
            self._rollout.record_generation(prompts, output)
        return output

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, *args: Any, **kwargs: Any) -> Any:
        turn = None
        if self._rollout is not None:
            most = self.engine.most_tokens if self.engine else self.generation_config.max_new_tokens
            limits = [most or context_of(self.model.config) - len(ids) for ids in prompt_ids]
            turn = self._rollout.sample_turn(prompt_ids, limits, images)
        return turn or super()._generate_single_turn(prompt_ids, images, *args, **kwargs)

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Tensor:
        return guarded_scores(self, super()._calculate_rewards, inputs, prompts, completions, completion_ids_list)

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
        inputs, paths, aux_loss = self._loss_inputs, self.fast_paths, None
        wanted = attention_mask[:, -logits_to_keep:].bool() if inputs is None else loss_mask(inputs)
        is_skipping = inputs is not None and paths.skipping.enabled
        has_images = any(value is not None for name, value in extras.items() if name != "sampling_mask")
        if compute_aux_loss or has_images or not (paths.packed_loss.enabled or is_skipping):
            given = (model, input_ids, attention_mask, logits_to_keep, batch_size, compute_entropy, compute_aux_loss)
            logps, entropies, aux_loss = super()._get_per_token_logps_and_entropies(*given, **extras)
        else:
            if inputs is not None and is_skipping:
                wanted = signal_mask(inputs)
            rows = (input_ids, attention_mask, wanted, extras.get("sampling_mask"))
            plain = super()._get_per_token_logps_and_entropies
            logps, entropies = fast_logps(self, plain, model, rows, batch_size, compute_entropy)
            if inputs is not None and entropies is not None:
                logps, entropies = fill_in_skipped(inputs, wanted, logps, entropies)
        if inputs is not None and "episodes" in inputs and "old_per_token_logps" not in inputs:
            self.checks.check_logprobs(inputs, logps, wanted, self)
        return logps, entropies, aux_loss

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        grad_norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        self._session_callback.grad_norm = grad_norm
        return grad_norm

    # Fast paths and samplers

    def set_fast_paths(self, **switches: bool) -> None:
        """Turn fast paths off, or on again, as in `set_fast_paths(sampler=False)`. Call it before `train`."""
        if self.is_in_train:
            raise InputError("a run is bound to its fast paths, so set_fast_paths cannot be called during train()")
        self.path_choice.off = turned_off(dict.fromkeys(self.path_choice.off, False) | switches)
        self._choose_fast_paths()

    def _choose_fast_paths(self) -> None:
        self.fast_paths = self.path_choice.choose()

    @property
    def uses_own_sampler(self) -> bool:
        return self.fast_paths.sampler.enabled and self.rollout_func is None

    def merged_generation_config(self) -> dict[str, Any]:
        return generation_settings(self.model.generation_config, getattr(self, "generation_config", None))

    def new_sampler(self, greedy: bool = False) -> Sampler:
        """A sampler for the weights as they are now."""
        if self.path_choice.is_due("sampler"):
            return Deferred(lambda requests: self._sampler_for(requests, greedy) or TransformersSampler(self, greedy))
        return self._sampler_for([], greedy) or TransformersSampler(self, greedy)

    def _sampler_for(
        self, requests: Sequence[Request], greedy: bool = False, has_images: bool = False
    ) -> Sampler | None:
        """None where transformers has to sample."""
        if self.engine is not None:
            return VllmSampler(self, self.engine.greedy() if greedy else {})
        if has_images or (self._is_vlm and self.tools):  # ours take no images, which a tool may return too
            return None
        self.path_choice.qualify_sampler(requests)
        if not self.fast_paths.sampler.enabled:
            return None
        settings = self.merged_generation_config() | ({"do_sample": False} if greedy else {})
        return self.path_choice.sampler(bare(self.model), Decoding.from_settings(settings, self.loss_temperature))

    def state_for_graders(self) -> SimpleNamespace:
        """The trainer's state as plain data."""
        known = dict(vars(self.state))
        if not self.state.max_steps:  # the loop has not filled it in yet, and a grader may divide by the run's length
            known = {name: known[name] for name in ("is_local_process_zero", "is_world_process_zero")}
            known |= {"max_steps": self.args.max_steps} if self.args.max_steps > 0 else {}
        return trainer_state(**known)

    # A run

    def train(
        self,
        resume_from_checkpoint: Resume = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
        *,
        stop_after_step: int | None = None,
        extend: bool = False,
        sign: str | None = None,
        start_from: StrPath | None = None,
        watch: bool | Mapping[str, Any] = False,
    ) -> Any:
        """Train, going on from the newest valid checkpoint in `output_dir` unless another is named.

        A checkpoint of stock TRL may be named too. The run then begins there, and vouches for no earlier step.

        Args:
            stop_after_step: seal a checkpoint at this step and return. The schedule stays that of the whole run.
            extend: allow `max_steps` or `num_train_epochs` to be higher than the run began with.
            sign: a gpg key that signs the record too.
            start_from: another run's checkpoint, whose weights and optimiser this new run begins with.
            watch: whether to watch for reward hacks, which calls the graders; or the keys of a recipe's `[watch]`.
        """
        if start_from is not None and resume_from_checkpoint is not None:
            raise InputError("start_from begins a new run, so it does not go with resume_from_checkpoint")
        folder = Path(super()._get_output_dir(trial))
        first_plan, watching = self.run_session.first_plan, WatchSettings.of(watch)
        session = self.run_session = Session(folder, stop_after_step, sign, first_plan, watching)
        self._prepare_launch()
        with contextlib.ExitStack() as stack:
            stack.callback(self._end_launch)
            checkpoint = stack.enter_context(session.opened(self, resume_from_checkpoint, extend, start_from))
            if checkpoint is None:
                self._step, self._buffered_inputs, self._epoch_start = 0, None, (0, 0)  # after an earlier call too
            elif (plan := read_plan(session.folder))["format"] < 4 and not plan["fast_paths"]["packed_loss"]["on"]:
                self.path_choice.keep_to(plan["fast_paths"])  # it began when only listed models had fast paths
                self._choose_fast_paths()
            try:
                self.run_tasks.start(self, resumed=checkpoint is not None)
                sealed_files = as_sealed(checkpoint) if checkpoint else contextlib.nullcontext()
                with self._following_graders(), sealed_files as sealed:
                    output = super().train(sealed and str(sealed), trial, ignore_keys_for_eval)
                step, seal = self.state.global_step, session.seal
                weights = seal["weights_sha256"] if seal and seal["step"] == step else self.weights_digest()
                session.outcome = {
                    "status": "finished" if step >= self.state.max_steps else "stopped",
                    **self.run_tasks.results(self),
                    "weights_sha256": weights,
                    "checks": dataclasses.asdict(Checks.total(ranks.all_gather(self.checks))),
                }
            except Exception as error:
                seal_last_step(self, self._session_callback.last, error, trial)
                raise
        return output

    def _prepare_launch(self) -> None:
        self.args.ignore_data_skip, self._last_loaded_step = False, -1  # vLLM may hold another run's weights
        if not self._has_trained:
            self._was_given_optimizer = self.optimizer is not None or self.lr_scheduler is not None
        elif not self._was_given_optimizer:
            # Drop the optimiser that an earlier `train()` made, so that a new run starts clean. A resume loads its own.
            self.optimizer = self.lr_scheduler = None
        self._session_callback, self._has_trained, self._has_begun = SessionCallback(self), True, False
        self.remove_callback(SessionCallback)
        self.add_callback(self._session_callback)  # after the script's own, so that it sees what they did
        self._choose_fast_paths()

    def _end_launch(self) -> None:
        self.outcome, self.record = self.run_session.outcome, self.run_session.record
        self.alarms = self.record.predicate["alarms"] if self.record else []
        self.is_in_train = False  # the loop leaves this set after an error
        self.path_choice.free_memory()

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if self.is_in_train else self._following_graders():
            return super().evaluate(*args, **kwargs)

    def _following_graders(self) -> contextlib.AbstractContextManager[None]:
        return self.run_session.following_graders(lambda: self.run_tasks.user_code(self))

    def _run_epoch(self, **loop: Any) -> None:
        if not self._has_begun:
            self._has_begun = True
            self.run_tasks.before_first_step(self)
        if self.run_session.why_no_step_follows(self.state.global_step, self.state.max_steps):
            self.control.should_training_stop = True  # resumed at its end, where the loop would take one more step
            return
        epoch, first = self._epoch_start
        if loop["resume_from_checkpoint"] is not None and not has_length(loop["train_dataloader"]):
            # The loop takes a stream to have had one epoch, however often it ran out.
            if loop["epoch"] < epoch:
                return
            if loop["epoch"] == epoch:
                loop |= {"epochs_trained": epoch, "steps_trained_in_current_epoch": self._step - first}
        if loop["epoch"] != epoch:
            self._epoch_start = loop["epoch"], self._step
        else:
            self._session_callback.restore_sampling()  # `on_epoch_begin` has been called for this epoch a second time
        if loop["epoch"] == loop["epochs_trained"]:
            # Draw the orders of the epochs that are past. TRL's sampler would otherwise repeat the first one's.
            for _ in range(loop["epoch"] if getattr(self._data_sampler, "shuffle", False) else 0):
                torch.randperm(self._data_sampler.num_samples, generator=self._data_sampler.generator)
            if place := wandb_run_ids(self.args):
                self.run_session.note("wandb", **place)
        super()._run_epoch(**loop)

    def _get_train_sampler(self, dataset: Any = None) -> Any:
        self._data_sampler = super()._get_train_sampler(dataset)
        return self._data_sampler

    # Saving

    save_model, save_state, save_metrics, create_model_card = map(
        _then_sign_again, ["save_model", "save_state", "save_metrics", "create_model_card"]
    )

    def weights_digest(self) -> str | None:
        return None if is_sharded(self.args) else trained_digest(self.model)

    def grpo_state(self) -> SavedState:
        is_inside_batch = self._step % self._micro_steps_per_batch != 0
        return SavedState(
            self._step,
            self._epoch_start,
            self._buffered_inputs if is_inside_batch else [],
            self._evaluation_batches,
            *copy.deepcopy((self.checks, self.env_rollouts.curriculum if self.env_rollouts else None)),
            self.sampling_changes.read(),
        )

    def save_start(self, folder: Path) -> None:
        if self.args.save_strategy != "no" and not is_sharded(self.args):
            self._save(str(folder))

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        # The arguments are pickled beside the weights, tokens and all.
        public = copy.copy(self.args)
        vars(public).update(blanked(vars(self.args)), hub_token=None)
        if options := public.model_init_kwargs:  # so that they still load a model
            public.model_init_kwargs = {name: value for name, value in options.items() if not is_secret_name(name)}
        with patched(self, args=public):
            super()._save(output_dir, state_dict)
        share_like_folder(Path(output_dir or self.args.output_dir).glob("*.safetensors"))

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging or super()._get_output_dir(trial))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        def save(staged: Path) -> None:
            with patched(self, _staging=staged.parent), patched(self.args, push_to_hub=False):
                super(GRPOTrainer, self)._save_checkpoint(model, trial)
            if is_sharded(self.args) and ranks.rank() == 0:
                checkpoint_weights.add_settings(self.model, self.processing_class, staged)
            self.grpo_state().save(staged, self.ref_model if self.args.sync_ref_model else None, is_sharded(self.args))

        if self._has_trained and not self.run_session.is_sealed(self.state.global_step):
            self.run_session.seal_checkpoint(self, save)
            self._session_callback.sealed_sampling = self.sampling_changes.read()
            if self.args.push_to_hub:
                self._push_from_checkpoint(str(self.run_session.folder / checkpoint_name(self.state.global_step)))

    # Loading

    def restore_grpo_state(self, saved: SavedState) -> None:
        # The buffer may be empty, but not None: TRL would then compute the micro-step, wrongly after a short step.
        self._step, self._epoch_start, self._buffered_inputs = saved.micro_step, saved.epoch_start, saved.buffered
        self._evaluation_batches, self.checks = saved.evaluation_batches, saved.checks
        self.episodes = [episode for batch in saved.buffered for episode in batch["episodes"]]
        if self.env_rollouts is not None:
            self.env_rollouts.curriculum = saved.curriculum
        self.sampling_changes.write(saved.sampling)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._last_loaded_step = -1
        if is_sharded(self.args) or not checkpoint_weights.load_converted(self.model, Path(resume_from_checkpoint)):
            with checkpoint_weights.keeping_types(self.model):
                super()._load_from_checkpoint(resume_from_checkpoint, model)
        if not is_sharded(self.args) and len(getattr(self.model, "peft_config", ())) > 1:
            checkpoint_weights.load_default_adapter(self.model, Path(resume_from_checkpoint))
        is_own = self.run_session.seal is not None or parent_of(self.run_session.folder) is not None
        is_own &= Path(resume_from_checkpoint, "adapter_config.json").is_file()
        if is_own and quantisation_of(self.model) and not is_sharded(self.args):
            # Versions of TRL differ in when they narrow QLoRA's adapter, and a run keeps the precision that it had.
            checkpoint_weights.match_adapter(self.model, Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        self._session_callback.last = None
        best = Path(self.state.best_model_checkpoint)
        with as_sealed(best) as sealed, patched(self.state, best_model_checkpoint=str(sealed)):
            with checkpoint_weights.keeping_types(self.model):
                super()._load_best_model()
            self._last_loaded_step = -1

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        session, state, args = self.run_session, self.state, self.args
        if session.seal is not None:
            super()._load_optimizer_and_scheduler(checkpoint)
            reference = self.ref_model if args.sync_ref_model else None
            self.restore_grpo_state(saved := SavedState.load(Path(checkpoint), reference, args.device))
            self._session_callback.sealed_sampling = saved.sampling
            if session.seal["weights_sha256"] != self.weights_digest():
                raise CheckFailed(f"{Path(checkpoint).name} did not load as the weights that were sealed")
        else:  # the run is new, and its own state follows from the step of the checkpoint that it begins with
            with checkpoint_weights.adopting(self.optimizer, self.lr_scheduler, state.global_step):
                super()._load_optimizer_and_scheduler(checkpoint)
            self._step, self._buffered_inputs = state.global_step * args.gradient_accumulation_steps, None
            self._epoch_start = (0, 0)
            if args.sync_ref_model and has_reference(Path(checkpoint)):
                load_reference(self.ref_model, Path(checkpoint))
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None  # it is not this run's
        checkpoint_weights.follow_schedule(self.optimizer, self.lr_scheduler)
        state.compute_steps(args, state.max_steps)  # the saved state has the old intervals
        if ranks.rank() == 0 and (why := session.why_no_step_follows(state.global_step, state.max_steps)):
            log.warning("%s %s", session.folder, why)
