"""The trainer that users see: the fast one, with a ledger, sealed checkpoints and exact resume."""

import contextlib
import copy
import dataclasses
import logging
import math
import os
import shutil
import signal
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers.trainer_utils import has_length

from vouchrl.core import retry
from vouchrl.core.curriculum import Curriculum
from vouchrl.core.episode import Episode
from vouchrl.core.errors import CheckFailed, Fault, InputError, Stopped, VouchError, described
from vouchrl.core.secrets import blanked, is_secret_name, scrubbed, scrubbed_result
from vouchrl.evidence.canonical import plain
from vouchrl.evidence.files import file_digest, locked, share_like_folder, sync
from vouchrl.evidence.record import Record, require_signing
from vouchrl.report import write_report_of_closed_run
from vouchrl.runs.checkpoints import as_sealed
from vouchrl.runs.events import note
from vouchrl.runs.layout import ADOPTED, PLAN, STAGING, TRAINER_STATE, checkpoint_name, episodes_file
from vouchrl.runs.ledger import episode_row, write_part
from vouchrl.runs.plans import value_name
from vouchrl.runs.writer import RunWriter
from vouchrl.train import hooks, provenance, ranks, resuming
from vouchrl.train.batches import Batch
from vouchrl.train.checks import Checks
from vouchrl.train.fast_trainer import FastTrainer
from vouchrl.train.models import is_finite, is_sharded
from vouchrl.train.script_tasks import following_state, script_tasks
from vouchrl.train.stopping import StopSignals

log = logging.getLogger(__name__)


class GRPOTrainer(FastTrainer):
    """A drop-in for `trl.GRPOTrainer`, whose `output_dir` becomes a run that can be resumed exactly and verified.

    Attributes:
        outcome: the run's status, weights' digest and checks once `train` has returned.
        record: on the main process, the run's signed record once `train` has returned.
    """

    record: Record | None = None
    audit: Callable[[], Mapping[str, Any]] | None = None
    """Gives the result of the reward's audit. It is asked when a run starts, and not when one goes on."""
    probe: Path | None = None
    """The record of a probe of the fabric, to keep in the run's."""
    curriculum: Curriculum | None = None
    _run: RunWriter | None = None
    _first_plan: dict[str, Any] | None = None
    _steps_callback: hooks.Steps | None = None
    _staging: Path | None = None
    _unwritten: tuple[Episode, ...] = ()
    _sampler_of_data: Any = None
    _has_trained = _was_given_optimizer = False
    optimizer: Any
    lr_scheduler: Any
    _epoch_start = (0, 0)
    """The current epoch, and its first micro-step."""

    def train(
        self,
        resume_from_checkpoint: str | os.PathLike[str] | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
        *,
        stop_after_step: int | None = None,
        extend: bool = False,
        sign: str | None = None,
    ) -> Any:
        """Train, going on from the newest valid checkpoint in `output_dir` unless another is named.

        A checkpoint of stock TRL may be named too. The run then begins there, and vouches for no earlier step.

        Args:
            stop_after_step: seal a checkpoint at this step and return. The schedule stays that of the whole run.
            extend: allow `max_steps` or `num_train_epochs` to be higher than the run began with.
            sign: a gpg key that signs the record too.
        """
        self._folder = Path(super()._get_output_dir(trial)).absolute()
        self._stop_after, self._gpg_key, self._unwritten, self.record = stop_after_step, sign, (), None
        self.args.ignore_data_skip, self._micro_batches_step, self._stopped_by = False, -1, 0
        self._drop_own_optimizer()
        if self._steps_callback is None:
            self._steps_callback = hooks.Steps(self, self._end_step, self._after_save)
        self._steps_callback.last = None
        self.remove_callback(hooks.Steps)
        self.add_callback(self._steps_callback)  # after the script's own, so that it sees what they did
        with contextlib.ExitStack() as stack:
            stack.enter_context(hooks.disk_faults(self._folder))
            stack.enter_context(ranks.lost_ranks_as_faults())
            checkpoint, self._sealed = ranks.on_main(lambda: self._open(stack, resume_from_checkpoint, extend))
            self._faults: list[dict[str, Any]] = []
            self._signals = stack.enter_context(StopSignals())
            stack.enter_context(retry.watching(self._note_fault))
            if checkpoint is None:
                self._step, self._buffered_inputs, self._epoch_start = 0, None, (0, 0)  # after an earlier call too
            try:
                ranks.together(self._require_shared_folder)
                self._before_training(resumed=checkpoint is not None)
                with self._following_graders() as self._note_grader_state:
                    sealed = checkpoint and str(stack.enter_context(as_sealed(Path(checkpoint))))
                    output = super().train(sealed, trial, ignore_keys_for_eval)
                status = "finished" if self.state.global_step >= self.state.max_steps else "stopped"
                self.outcome = {"status": status, **self._after_training()}
            except Exception as error:
                self._seal_last_step(error, trial)
                with contextlib.suppress(OSError, VouchError):  # the first error is the one to report
                    self._note_fault(error, fatal=True)
                    self.outcome = {"status": "failed", "weights_sha256": self._sealed.get("weights_sha256")}
                    self._close()
                raise
            ranks.on_main(self._close)
            self._stopped_by = max(ranks.everyones(self._signals.received))
        if number := self._stopped_by:
            where = self._folder / checkpoint_name(self.state.global_step)
            raise Stopped(number, f"stopped by {signal.Signals(number).name} after sealing {where}")
        return output

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if self.is_in_train else self._following_graders():
            return super().evaluate(*args, **kwargs)

    # What a recipe's trainer does differently

    def _tasks(self) -> provenance.Tasks:
        return script_tasks(self)

    def _following_graders(self) -> contextlib.AbstractContextManager[Callable[[], object]]:
        """Log which of the graders' values training changes, since a resume starts them afresh."""

        def note_state(names: list[str]) -> None:
            if self.record is None:  # or else the log has been signed
                with contextlib.suppress(OSError):
                    self._note("grader_state", names=names)

        return following_state(self, note_state) if ranks.rank() == 0 else contextlib.nullcontext(lambda: None)

    def _check_resumable(self, seal: Record) -> None:
        """Raise if something that the plan cannot show has changed since `seal`."""

    def _before_training(self, resumed: bool) -> None:
        """The weights are still the starting ones here."""

    def _after_training(self) -> dict[str, Any]:
        """Facts for the record."""
        is_sealed = self._sealed.get("step") == self.state.global_step
        weights = self._sealed["weights_sha256"] if is_sealed else self._weights_digest()
        return {"weights_sha256": weights, "checks": dataclasses.asdict(Checks.total(ranks.everyones(self.checks)))}

    def _secrets(self) -> list[str | None]:
        return [self.args.hub_token]

    # Opening and closing the run

    def _open(self, stack: contextlib.ExitStack, resume: Any, extend: bool) -> tuple[str | None, dict[str, Any]]:
        """Lock the folder, and resume or start its run. Returns the checkpoint to load, and the facts of its seal."""
        began = time.perf_counter()
        require_signing(self._gpg_key)
        self._folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locked(self._folder))
        weights = provenance.trained_digest(self.model)
        tasks = self._tasks()
        plan = provenance.describe(self, tasks, weights)
        now = copy.deepcopy(plan)
        if first := self._first_plan:  # a second call finds these changed by the training itself
            plan["bound"] |= {name: first["bound"][name] for name in ("model.start", "model.reference", "optimizer")}
        run = RunWriter(self._folder, plan, tasks.in_terms_of)
        seal, adopted = run.find_beginning(resume, extend, weights)
        if isinstance(resume, bool) and resume != bool(seal or adopted):
            cause = "has no valid checkpoint to resume from" if resume else "holds a run already; use another folder"
            raise InputError(f"{self._folder} {cause}")
        if seal is None:
            if adopted is not None and not is_sharded(self.args):
                resuming.require_same_model(self.model, adopted.folder)
            audit = scrubbed_result(plain(self.audit() if self.audit else {"verdict": "skipped"}))
            run.plan = self._first_plan = now | {"audit": audit}
            run.start(tasks.inputs, self._save_start, adopted)
        else:
            self._first_plan = plan
            self._check_resumable(seal)
            run.resume(seal)
            run.prune(self.args.save_total_limit, run.best_step())  # a kill may have come between sealing and pruning
            hooks.continue_wandb(self._folder, self.args)
            tasks.warn_of_unbound(self._folder)
        if self.probe is not None:
            run.keep_probe(self.probe)
        self._run = run
        self._note("opened", open_seconds=time.perf_counter() - began)
        if declared := sorted(value_name(grader, name) for grader, names in tasks.state.items() for name in names):
            self._note("grader_state", names=declared)
        if run.seal is None:
            return str(self._folder / ADOPTED) if adopted else None, {}
        return str(run.seal.path.parent), run.seal.predicate

    def _require_shared_folder(self) -> None:
        if not (self._folder / PLAN).is_file():
            raise InputError(f"{self._folder} is not on a file system that all nodes share")

    def _drop_own_optimizer(self) -> None:
        """That of an earlier call. A resume loads its state, and a new run must start without any."""
        if self._has_trained and not self._was_given_optimizer:
            self.optimizer = self.lr_scheduler = None
        elif not self._has_trained:
            self._was_given_optimizer = self.optimizer is not None or self.lr_scheduler is not None
        self._has_trained = True

    def _save_start(self, folder: Path) -> None:
        if self.args.save_strategy != "no" and not is_sharded(self.args):
            self._save(str(folder))

    def _close(self) -> None:
        if self._run is not None:
            facts = dict(self.outcome)
            self.record = self._run.close(facts.pop("status"), facts, self._gpg_key)
            write_report_of_closed_run(self.record)

    def _note(self, event: str, **facts: Any) -> None:
        if self._run is not None:
            note(self._folder, event, **facts)

    def _note_fault(self, error: BaseException, fatal: bool = False) -> None:
        message = scrubbed(str(error) if isinstance(error, VouchError) else described(error, True), self._secrets())
        fault = {"step": self.state.global_step + 1, "message": message, "fatal": fatal}
        if ranks.rank() == 0:
            self._note("fault", **fault)
        else:  # rank 0 keeps the log, and is told at the end of the step
            self._faults.append({**fault, "message": f"rank {ranks.rank()}: {message}"})

    # The ledger

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        batch = super()._generate_and_score_completions(inputs)
        if self.model.training:
            self._unwritten += tuple(batch["episodes"])
        return batch

    def _prepare_inputs(self, generation_batch: Any) -> Batch:
        fresh = len(self._unwritten)
        inputs = super()._prepare_inputs(generation_batch)
        # Read from the buffer, so that the ledger has the advantages as they are trained on.
        for batch in self._buffered_inputs if len(self._unwritten) > fresh else []:
            for episode, advantage in zip(batch["episodes"], batch["advantages"].tolist(), strict=True):
                episode.advantage = advantage if isinstance(advantage, float) else None
        return inputs

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        self._grad_norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        return self._grad_norm

    def _end_step(self, learning_rate: float, epoch: float, seconds: float) -> bool:
        """Write the step that has just ended. Returns whether the run is to stop at it."""
        began, step, weights = time.perf_counter(), self.state.global_step, self.reward_weights.tolist()
        rows = [episode_row(episode, step, weights) for episode in self._unwritten]
        names = [[episode.id for episode in micro_batch] for micro_batch in self.micro_batches]
        part = ranks.together(lambda: write_part(self._folder, ranks.rank(), rows))
        written, self._unwritten, self._faults = ranks.to_main((part, names, self._faults)), (), []
        received = max(ranks.everyones(self._signals.received))
        if self._run is not None:
            for fault in (fault for _, _, own in written for fault in own):
                log.warning("%s; it went on", fault["message"])
                self._note("fault", **fault)
            norm = float(self._grad_norm if self._grad_norm is not None else math.nan)
            line = {
                "step": step,
                "epoch": epoch,
                "max_steps": self.state.max_steps,
                "learning_rate": learning_rate,
                "grad_norm": norm if math.isfinite(norm) else None,
                "micro_batches": [micro_batch for _, own, _ in written for micro_batch in own],
            }
            self._run.ledger.append(line, [part for part, _, _ in written])
            self._note("step", step=step, seconds=seconds, ledger_seconds=time.perf_counter() - began)
        self._stopped_by = received  # a signal that comes after the ranks have conferred counts at the next step
        return bool(received) or (self._stop_after is not None and step >= self._stop_after)

    # Saving

    def _weights_digest(self) -> str | None:
        return None if is_sharded(self.args) else provenance.trained_digest(self.model)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging or super()._get_output_dir(trial))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step, began = self.state.global_step, time.perf_counter()
        if self._steps_callback is None or self._sealed.get("step") == step:
            return
        self._staging = self._folder / STAGING
        staged, best = self._staging / checkpoint_name(step), self.state.best_global_step

        def save() -> None:
            with hooks.changed(self.args, push_to_hub=False):
                super(GRPOTrainer, self)._save_checkpoint(model, trial)
            resuming.save_state(self, staged)
            sync(self._folder / episodes_file(ranks.rank()))

        try:
            ranks.together(save)
        except BaseException:
            shutil.rmtree(staged, ignore_errors=True)
            raise
        finally:
            self._staging = None
        if best == step:  # it was given its path while it was staged
            self.state.best_model_checkpoint = str(self._folder / checkpoint_name(step))

        def seal() -> dict[str, Any]:
            assert self._run is not None
            self.state.save_to_json(str(staged / TRAINER_STATE))
            saved = time.perf_counter()
            self._note_grader_state()  # now, since a kill would leave no later chance
            facts = {"weights_sha256": self._weights_digest(), "resumable": not self.args.save_only_model}
            self._run.seal_checkpoint(step, facts)
            self._run.prune(self.args.save_total_limit, best)
            self._note("checkpoint", step=step, save_seconds=saved - began, seal_seconds=time.perf_counter() - saved)
            return {**facts, "step": step}

        self._sealed = ranks.on_main(seal)
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(self._folder / checkpoint_name(step)))

    def _after_save(self) -> None:
        if self._run is not None:
            self._run.warn_if_spoilt()

    def _seal_last_step(self, error: Exception, trial: Any) -> None:
        """After a fault, seal the finished steps. That needs every rank, and weights that have not diverged."""
        last, step = self._steps_callback and self._steps_callback.last, self.state.global_step
        if ranks.size() == 1:
            is_fault = isinstance(error, Fault | OSError | MemoryError)
        else:  # an error of any other library reaches the other ranks as a fault
            is_fault = getattr(error, "is_shared", False) and not isinstance(error, CheckFailed | InputError)
        if not (last and is_fault):
            return
        try:
            if self._sealed.get("step") != step and all(ranks.everyones(is_finite(self.model))):
                last.restore()
                self._save_checkpoint(self.model_wrapped, trial)
                sequel = "but save_only_model leaves nothing to resume from"
                if self._sealed["resumable"]:
                    sequel = "so the same launch again goes on from there"
                log.warning("sealed step %d, %s", step, sequel)
                self.callback_handler.on_save(self.args, self.state, self.control)
        except Exception as second:  # the first error is the one to raise
            log.warning("could not seal step %d: %s", step, described(second))

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        # The arguments are pickled beside the weights, tokens and all.
        public = copy.copy(self.args)
        vars(public).update(blanked(vars(self.args)), hub_token=None)
        if options := public.model_init_kwargs:  # so that they still load a model
            public.model_init_kwargs = {name: value for name, value in options.items() if not is_secret_name(name)}
        with hooks.changed(self, args=public):
            super()._save(output_dir, state_dict)
        share_like_folder(Path(output_dir or self.args.output_dir).glob("*.safetensors"))

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        super().save_model(*args, **kwargs)
        self._sign_again()

    def save_state(self) -> None:
        super().save_state()
        self._sign_again()

    def save_metrics(self, *args: Any, **kwargs: Any) -> None:
        super().save_metrics(*args, **kwargs)
        self._sign_again()

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        self._sign_again()

    def _sign_again(self) -> None:
        """Scripts save into `output_dir` after training, and the record has to list those files too."""
        if self.record is not None and self._folder.is_dir():
            with locked(self._folder):
                if self.record.path.is_file() and file_digest(self.record.path) == self.record.sha256:
                    self._close()

    # Resuming

    def _get_train_sampler(self, dataset: Any = None) -> Any:
        self._sampler_of_data = super()._get_train_sampler(dataset)
        return self._sampler_of_data

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if is_sharded(self.args) or not resuming.load_converted(self.model, Path(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if self._steps_callback is not None:
            self._steps_callback.last = None
        with (
            as_sealed(Path(self.state.best_model_checkpoint)) as sealed,
            hooks.changed(self.state, best_model_checkpoint=str(sealed)),
        ):
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        with contextlib.nullcontext() if self._sealed else resuming.adopting(self):
            super()._load_optimizer_and_scheduler(checkpoint)
        self.state.compute_steps(self.args, self.state.max_steps)  # the saved state has the old intervals
        if self._sealed:
            resuming.load_state(self, Path(checkpoint))
            if self._sealed["weights_sha256"] != self._weights_digest():
                raise CheckFailed(f"{Path(checkpoint).name} did not load as the weights that were sealed")
        if ranks.rank() == 0 and (why := self._why_no_step_follows()):
            log.warning("%s %s", self._folder, why)

    def _why_no_step_follows(self) -> str | None:
        if (step := self.state.global_step) >= self.state.max_steps:
            return (
                f"is finished, at step {step}; to train on, raise max_steps and pass --extend (extend=True), "
                "or use another folder for a new run"
            )
        if self._stop_after is not None and 0 < self._stop_after <= step:
            return f"is at step {step} already; to train on, raise or leave out --stop-after-step (stop_after_step)"
        return None

    def _run_epoch(self, **loop: Any) -> None:
        if self._why_no_step_follows():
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
        if loop["epoch"] == loop["epochs_trained"]:
            resuming.skip_epochs(self._sampler_of_data, loop["epoch"])
            if place := hooks.wandb_place(self.args):
                self._note("wandb", **place)
        super()._run_epoch(**loop)
