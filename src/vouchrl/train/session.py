"""One launch of a run: its folder and lock, ledger, log, signals, faults, seals and record."""

import contextlib
import copy
import logging
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError

from vouchrl.core import retry
from vouchrl.core.episode import Episode
from vouchrl.core.errors import Fault, InputError, Stopped, VouchError, described
from vouchrl.core.secrets import scrubbed, scrubbed_result
from vouchrl.core.text import StrPath
from vouchrl.evidence.canonical import plain
from vouchrl.evidence.files import file_digest, locked, sync
from vouchrl.evidence.record import Record, require_signing
from vouchrl.report.page import RunPage
from vouchrl.runs import layout
from vouchrl.runs.checkpoints import Seal, seal_of
from vouchrl.runs.events import note
from vouchrl.runs.ledger import Part, Row, StepLine, episode_row, without_token_details, write_part
from vouchrl.runs.plans import Plan, read_plan, value_name, why_not_exact
from vouchrl.runs.writer import RunWriter
from vouchrl.train import plans, ranks
from vouchrl.train.checkpoint_weights import require_same_model
from vouchrl.train.digests import trained_digest
from vouchrl.train.grader_state import GraderState
from vouchrl.train.models import is_sharded
from vouchrl.train.stop_signals import StopSignals
from vouchrl.train.wandb_runs import continue_wandb
from vouchrl.train.watching import RunWatch
from vouchrl.watch.settings import WatchSettings

Resume = str | os.PathLike[str] | bool | None

# A second `train()` of one trainer finds these changed by the training itself.
_CHANGED_BY_TRAINING = ("grpo.temperature", "model.generation", "model.reference", "model.start", "optimizer")

log = logging.getLogger(__name__)


class _RankStep(NamedTuple):
    """What a rank tells rank 0 at the end of a step."""

    part: Part
    micro_batches: list[list[str]]
    sampling: list[dict[str, Any]]
    faults: list[dict[str, Any]]
    has_supports: bool
    rows: list[Row]
    """For the watch, without the parts that it does not read."""


class Session:
    """One launch of a run. Each rank writes its own episodes, and rank 0 writes everything else.

    Attributes:
        step: the last step that has ended.
        seal: the seal of the newest checkpoint.
        planned_sampling: the generation settings that the run began with.
        stopped_by: the number of the signal that has stopped the run, or 0.
        outcome: the run's status and the facts for its record, once it has been closed.
        is_alarmed: whether an alarm is to stop the run.
        news: on rank 0, figures that the trackers should get at once. Whoever sends them clears it.
        record: on rank 0, the signed record, once the run has been closed.
    """

    def __init__(
        self,
        folder: Path,
        stop_after: int | None = None,
        gpg_key: str | None = None,
        first_plan: Plan | None = None,
        watch: WatchSettings | None = None,
    ) -> None:
        """`first_plan` is the plan of this trainer's earlier `train()` call, if there was one."""
        self.folder, self.stop_after = folder.absolute(), stop_after
        self.first_plan, self._gpg_key = first_plan, gpg_key
        self.step = self.stopped_by = 0
        self.seal: Seal | None = None
        self.outcome: dict[str, Any] = {}
        self.record: Record | None = None
        self._run: RunWriter | None = None
        self._watch_settings, self._is_watched = watch or WatchSettings(enabled=False), False
        self._watch: RunWatch | None = None
        self.is_alarmed, self.news, self._page = False, dict[str, float](), RunPage(self.folder)
        self._secrets: list[str | None] = []
        self.planned_sampling: dict[str, Any] = {}
        self._plans_own_sampler = False
        self._graders, self._signals = GraderState(dict, self._note_grader_state), StopSignals()
        # What the current step has gathered for the ledger and the log.
        self._episodes: list[Episode] = []
        self._sampling: list[dict[str, Any]] = []
        self._faults: list[dict[str, Any]] = []

    @contextlib.contextmanager
    def opened(
        self, trainer: Any, resume: Resume, extend: bool, start_from: StrPath | None = None
    ) -> Iterator[Path | None]:
        """Lock the folder, and start or resume its run. Yields the checkpoint to load, if any.

        The block must set `outcome` or raise, and the record is written either way. If a signal
        has stopped the run, this then raises `Stopped`.
        """
        self._secrets = [trainer.args.hub_token, *trainer.run_tasks.secrets]
        with _disk_faults(self.folder), ranks.lost_ranks_as_faults(), contextlib.ExitStack() as lock:
            opening = ranks.on_main_rank(lambda: self._open(trainer, lock, resume, extend, start_from))
            checkpoint, self.seal, self.step, self.planned_sampling = opening
            with self._signals, retry.watching(self._note_fault):
                try:
                    ranks.on_all_ranks(self._require_shared_folder)
                    self._is_watched = self._watch_settings.enabled or trainer.run_tasks.has_check_reward
                    self._follow_watch(lambda: self._start_watch(trainer, lock))
                    yield checkpoint
                    ranks.on_all_ranks(lambda: trainer.run_tasks.before_record(self.folder))
                except Exception as error:
                    with contextlib.suppress(OSError, VouchError):  # the first error is the one to report
                        self._note_fault(error, fatal=True)
                        trainer.run_tasks.before_record(self.folder)
                        self.outcome = {"status": "failed", "weights_sha256": self.seal and self.seal["weights_sha256"]}
                        self._write_record()
                    raise
                ranks.on_main_rank(self._write_record)
                self.stopped_by = max(ranks.all_gather(self._signals.received))
        if number := self.stopped_by:
            where = self.folder / layout.checkpoint_name(self.step)
            raise Stopped(number, f"stopped by {signal.Signals(number).name} after sealing {where}")

    def _open(
        self, trainer: Any, lock: contextlib.ExitStack, resume: Resume, extend: bool, start_from: StrPath | None
    ) -> tuple[Any, ...]:
        began, args = time.perf_counter(), trainer.args
        require_signing(self._gpg_key)
        self.folder.mkdir(parents=True, exist_ok=True)
        lock.enter_context(locked(self.folder))
        weights, tasks = trained_digest(trainer.model), trainer.run_tasks.bind(trainer)
        now = plans.describe(trainer, tasks, weights)
        plan = copy.deepcopy(now)
        if self.first_plan is not None:
            plan["bound"] |= {name: self.first_plan["bound"][name] for name in _CHANGED_BY_TRAINING}
        run = RunWriter(self.folder, plan, tasks, plans.bound_defaults(trainer))
        seal, adopted = run.find_beginning(resume, extend, weights, start_from)
        if isinstance(resume, bool) and resume != bool(seal or adopted):
            cause = "has no valid checkpoint to resume from" if resume else "holds a run already; use another folder"
            raise InputError(f"{self.folder} {cause}")
        if seal is None:
            if adopted is not None and not is_sharded(args):
                require_same_model(trainer.model, adopted.folder)
            now["audit"] = scrubbed_result(plain(trainer.audit() if trainer.audit else {"verdict": "skipped"}))
            run.plan = self.first_plan = now
            run.start(trainer.save_start, adopted)
        else:
            self.first_plan = plan
            trainer.run_tasks.check_resumable(trainer, seal)
            run.resume(seal)
            run.prune(args.save_total_limit, run.best_step())  # a kill may have come between sealing and pruning
            continue_wandb(self.folder, args)
            tasks.warn_of_unbound(self.folder)
        if why := why_not_exact(now):
            log.warning(why)
        if trainer.probe is not None:
            run.keep_probe(trainer.probe)
        self._run = run
        self.note("opened", open_seconds=time.perf_counter() - began)
        if why:
            self.note("not_exact", reason=why)
        if declared := sorted(value_name(grader, name) for grader, names in tasks.state.items() for name in names):
            self.note("grader_state", names=declared)
        stored = read_plan(self.folder)
        sampling, self._plans_own_sampler = stored["bound"]["model.generation"], stored["own_sampler"]
        checkpoint = run.seal.path.parent if run.seal else adopted and self.folder / layout.ADOPTED
        return checkpoint, run.seal and seal_of(run.seal), run.ledger.position()["step"], sampling

    def _start_watch(self, trainer: Any, stack: contextlib.ExitStack) -> None:
        self._watch = RunWatch(trainer, self.folder, self.step, self._watch_settings, stack)

    def _follow_watch(self, work: Callable[[], None]) -> None:
        """Have rank 0 do `work` if the run is watched, and tell every rank whether an alarm is to stop the run."""

        def follow() -> bool:
            before = self._watch.alarm_count if self._watch else None
            work()
            assert self._watch is not None
            if before not in (None, self._watch.alarm_count):
                self.news["watch/alarms"] = self._watch.alarm_count
            return self._watch.must_stop

        self.is_alarmed = self._is_watched and ranks.on_main_rank(follow)

    def add_held_out(self, point: dict[str, Any]) -> None:
        """Every rank calls it, with a held-out score of the latest step."""
        self._follow_watch(lambda: self._watch.add_held_out(point) if self._watch else None)

    @property
    def metrics(self) -> dict[str, float]:
        """On rank 0, the watch's figures for the latest step."""
        return self._watch.metrics if self._watch else {}

    @property
    def reward_range(self) -> list[float]:
        """On rank 0, the lowest and highest rewards that the watch has seen."""
        return self._watch.watch.reward_range if self._watch and self._watch.watch else []

    def _require_shared_folder(self) -> None:
        if not (self.folder / layout.PLAN).is_file():
            raise InputError(f"{self.folder} is not on a file system that all nodes share")

    @contextlib.contextmanager
    def following_graders(self, code: Callable[[], dict[str, Any]]) -> Iterator[None]:
        """Log which values of the user's `code` change within the block."""
        self._graders = GraderState(code if ranks.rank() == 0 else dict, self._note_grader_state)
        with contextlib.closing(self._graders):
            yield

    def add_batch(self, episodes: Sequence[Episode], sampling_changes: dict[str, Any], own_sampler: bool) -> None:
        """Keep a training batch for the ledger, with how it was sampled."""
        self._episodes += episodes
        self._sampling.append(sampling_changes | {"own_sampler": own_sampler})

    def end_step(self, line: StepLine, reward_weights: list[float], seconds: float, figures: dict[str, float]) -> None:
        """Write the step that has just ended, given this rank's `line`. The log gets its `figures` too."""
        began, self.step = time.perf_counter(), line["step"]
        rows = [episode_row(episode, self.step, reward_weights) for episode in self._episodes]
        part = ranks.on_all_ranks(lambda: write_part(self.folder, ranks.rank(), rows))
        has_supports = any("supports" in row for row in rows)
        seen = [without_token_details(row) for row in rows if self._is_watched]
        written = ranks.gather(_RankStep(part, line["micro_batches"], self._sampling, self._faults, has_supports, seen))
        self._episodes, self._sampling, self._faults = [], [], []
        # A signal that comes after the ranks have compared notes counts at the next step.
        self.stopped_by = max(ranks.all_gather(self._signals.received))
        if self._run is not None:
            for fault in (fault for own in written for fault in own.faults):
                log.warning("%s; it went on", fault["message"])
                self.note("fault", **fault)
            line["micro_batches"] = [micro_batch for own in written for micro_batch in own.micro_batches]
            if sampling := self._sampling_of([batch for own in written for batch in own.sampling]):
                line["sampling"] = sampling
            self._run.ledger.append(line, [own.part for own in written], any(own.has_supports for own in written))
            self.note("step", step=self.step, seconds=seconds, ledger_seconds=time.perf_counter() - began, **figures)
        seen = sorted((row for own in written for row in own.rows), key=lambda row: row["batch"])
        self._follow_watch(lambda: self._watch.add_step(self.step, seen, seconds) if self._watch else None)

    @property
    def must_stop(self) -> bool:
        """Whether the run is to stop at the step that has just ended."""
        return (
            bool(self.stopped_by) or self.is_alarmed or (self.stop_after is not None and self.step >= self.stop_after)
        )

    def _sampling_of(self, batches: list[dict[str, Any]]) -> dict[str, Any]:
        """How a step's batches, on all ranks, were sampled otherwise than the plan says."""
        changes = {name: value for batch in batches for name, value in batch.items() if name != "own_sampler"}
        is_own = all(batch["own_sampler"] for batch in batches)
        return changes | ({"own_sampler": is_own} if batches and is_own != self._plans_own_sampler else {})

    def is_sealed(self, step: int) -> bool:
        return self.seal is not None and self.seal["step"] == step

    def seal_checkpoint(self, trainer: Any, save: Callable[[Path], None]) -> None:
        """Have every rank `save` into a staging folder, and then seal that and give it its name."""
        began, state, best = time.perf_counter(), trainer.state, trainer.state.best_global_step
        staged = self.folder / layout.STAGING / layout.checkpoint_name(step := state.global_step)
        try:
            ranks.on_all_ranks(lambda: save(staged))
            ranks.on_all_ranks(lambda: sync(self.folder / layout.episodes_file(ranks.rank())))
        except BaseException:
            shutil.rmtree(staged, ignore_errors=True)
            raise
        if best == step:  # it was given its path while it was staged
            state.best_model_checkpoint = str(self.folder / staged.name)

        def seal() -> Seal:
            assert self._run is not None
            state.save_to_json(str(staged / layout.TRAINER_STATE))
            saved = time.perf_counter()
            self._graders.at_checkpoint()
            if self._watch is not None:
                self._watch.save(step)
            seal = self._run.seal_checkpoint(step, trainer.weights_digest(), not trainer.args.save_only_model)
            self._run.prune(trainer.args.save_total_limit, best)
            self.note("checkpoint", step=step, save_seconds=saved - began, seal_seconds=time.perf_counter() - saved)
            if step < state.max_steps and not self.must_stop:  # otherwise the record and its page come next
                self._page.refresh()
            return seal

        self.seal = ranks.on_main_rank(seal)

    def warn_if_checkpoint_changed(self) -> None:
        if self._run is not None:
            self._run.warn_if_checkpoint_changed()

    def why_no_step_follows(self, step: int, max_steps: int) -> str | None:
        if step >= max_steps:
            return (
                f"is finished, at step {step}; to train on, raise max_steps and pass --extend (extend=True), "
                "or use another folder for a new run"
            )
        if self.is_alarmed:
            return 'has raised an alarm, which `vouchrl inspect` shows; to train on anyway, set on_alarm to "warn"'
        if self.stop_after is not None and 0 < self.stop_after <= step:
            return f"is at step {step} already; to train on, raise or leave out --stop-after-step (stop_after_step)"
        return None

    def sign_again(self) -> None:
        """Scripts save into the folder after training, and the record has to list those files too."""
        if self.record is not None and self.folder.is_dir():
            with locked(self.folder):
                if self.record.path.is_file() and file_digest(self.record.path) == self.record.sha256:
                    self._write_record()

    def _write_record(self) -> None:
        if self._run is not None:
            facts = dict(self.outcome)
            self.record = self._run.close(facts.pop("status"), facts, self._gpg_key)
            self._page.close(self.record)

    def note(self, event: str, **facts: Any) -> None:
        """On rank 0, add a line to the run's log."""
        if self._run is not None:
            note(self.folder, event, **facts)

    def _note_grader_state(self, names: list[str]) -> None:
        if self.record is None:  # otherwise the log has been signed
            with contextlib.suppress(OSError):
                self.note("grader_state", names=names)

    def _note_fault(self, error: BaseException, fatal: bool = False) -> None:
        message = scrubbed(str(error) if isinstance(error, VouchError) else described(error, True), self._secrets)
        fault = {"step": self.step + 1, "message": message, "fatal": fatal}
        if ranks.rank() == 0:
            self.note("fault", **fault)
        else:  # rank 0 keeps the log, and is told at the end of the step
            self._faults.append({**fault, "message": f"rank {ranks.rank()}: {message}"})


@contextlib.contextmanager
def _disk_faults(folder: Path) -> Iterator[None]:
    """Name a full disk as such. Each library that writes reports one in its own way."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        signs = ("No space left", "quota exceeded", "File too large", "unexpected pos", "file write failed")
        if isinstance(error, VouchError) or not any(sign in str(error) for sign in signs):
            raise
        raise Fault(f"no room to write in {folder}; what was sealed is whole, so make room and run again") from error
