"""Writing a run, so that a kill at any moment leaves a folder that the same command can go on with."""

import contextlib
import json
import logging
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vouchrl.core.errors import CheckFailed, InputError
from vouchrl.core.secrets import blanked
from vouchrl.core.text import StrPath
from vouchrl.evidence.files import (
    LOCK,
    PARTIAL,
    entries,
    file_digest,
    is_plain_file,
    share_like_folder,
    sync,
    sync_tree,
    write_atomically,
)
from vouchrl.evidence.record import GPG_SIGNATURE, RECORD, REPORT, Record, read_record, write_record
from vouchrl.runs import layout
from vouchrl.runs.adoption import Adopted, is_stock, named_checkpoint, stock_checkpoints
from vouchrl.runs.alarms import inherited_hacks, read_alarms
from vouchrl.runs.checkpoints import Seal, newest_valid, seal_of, start_anew, valid_seal
from vouchrl.runs.events import last_event, note
from vouchrl.runs.ledger import LedgerWriter
from vouchrl.runs.parents import parent_seal, require_fit
from vouchrl.runs.plans import (
    LENGTH,
    Changes,
    Plan,
    across_versions,
    differences,
    in_words,
    is_extension,
    origin,
    read_plan,
    split_name,
)
from vouchrl.runs.task_binding import TaskBinding

_CLOSING = (GPG_SIGNATURE, RECORD, REPORT)
_PARTS = (
    layout.SEALS,
    layout.LEDGER,
    layout.LOG,
    layout.PROBES,
    layout.ADOPTED,
    layout.START,
    layout.INPUTS,
    layout.PLAN,
)
_TRACKERS = ("mlruns", "runs", "swanlog", "tensorboard", "trackio", "wandb")
_ROUNDING = ("package.", "vouchrl.source", "device", "threads")

log = logging.getLogger(__name__)


def is_run(folder: Path) -> bool:
    """Whether `folder` holds a run, or the beginnings of one."""
    if (folder / layout.STAGING).is_dir():
        return True
    with contextlib.suppress(CheckFailed):
        return "bound" in read_plan(folder)
    return (folder / layout.STEPS).is_file()


class RunWriter:
    """Call `find_beginning`, then `start` or `resume`, and `close` at the end. The caller holds the folder's lock."""

    ledger: LedgerWriter

    def __init__(self, folder: Path, plan: Plan, binding: TaskBinding, defaults: Mapping[str, Sequence[Any]]) -> None:
        """`defaults` has the default values of the libraries' settings, by their names in the plan's `bound`."""
        self.folder, self.plan, self._binding, self._defaults = folder, plan, binding, defaults
        self.seal: Record | None = None
        """The seal of the newest checkpoint."""
        self._staging = folder / layout.STAGING
        self._home = folder
        """The run that the checkpoint to resume from belongs to."""
        self._passed_over: list[str] = []
        self._changes: Changes = {}
        self._foreign: list[str] = []
        """What others had put in the folder when this launch began. It stays outside the seal."""
        self._carried: dict[str, tuple[str, int]] = {}
        """The digest and the time of each file that a script saved after an earlier launch."""

    def find_beginning(
        self, resume: StrPath | bool | None, extend: bool, weights: str, start_from: StrPath | None = None
    ) -> tuple[Record | None, Adopted | None]:
        """The seal to resume from, or the checkpoint to start from, or neither. Writes nothing.

        `resume` is the trainer's `resume_from_checkpoint`, and `weights` the digest of those in memory.
        """
        if start_from is not None and (parent := parent_seal(self.folder, start_from)) is not None:
            self._require_free(may_replace=[])
            require_fit(parent, self.plan)
            for warning in inherited_hacks(parent.path.parent.parent, seal_of(parent)["step"]):
                log.warning("this run may keep a hack, since %s", warning)
            return None, Adopted.sealed(parent, self.folder)
        if resume is True:
            named = next(reversed(stock_checkpoints(self.folder)), None)
        else:
            named = None if resume is None or resume is False else named_checkpoint(self.folder, resume)
        if named is not None and is_stock(named):
            self._require_room_for(adopted := Adopted.of(named))
            return None, adopted
        seal = self._find_checkpoint(named, extend, weights)
        return seal, None if seal else Adopted.kept_in(self.folder)

    def _find_checkpoint(self, named: Path | None, extend: bool, weights: str) -> Record | None:
        self._require_free(may_replace=[])
        if named is None:
            seal, self._passed_over = newest_valid(self.folder)
        else:
            theirs, ours = named.parent / layout.PLAN, self.folder / layout.PLAN
            if theirs.is_file() and (not ours.exists() or file_digest(ours) == file_digest(theirs)):
                self._home = named.parent
            seal = valid_seal(self._home, named)
        if seal is not None:
            self._compare(seal, extend, weights)
        return seal

    def _require_room_for(self, adopted: Adopted) -> None:
        """Refuse a folder that holds other work. The stock job's own is allowed, and its checkpoints are set aside."""
        self._require_free(stock_checkpoints(self.folder) if adopted.folder.parent.samefile(self.folder) else [])
        if not stock_checkpoints(self.folder) and newest_valid(self.folder)[0] is not None:
            raise InputError(f"{self.folder} holds a run that did not begin from {adopted.source}; use another folder")

    def _require_free(self, may_replace: list[Path]) -> None:
        stock = stock_checkpoints(self.folder)
        others = stock if is_run(self.folder) else self._own_entries()
        if taken := [path for path in others if path not in may_replace]:
            fix = "resume_from_checkpoint can go on from it, or " if taken[0] in stock else ""
            raise InputError(f"{self.folder} already holds other work ({taken[0].name}); {fix}use another folder")

    def _compare(self, seal: Record, extend: bool, weights: str) -> None:
        old = read_plan(self._home)
        now = across_versions(old["bound"], self._binding.comparable_with(old, self.plan["bound"]), self._defaults)
        sides = old["bound"] | seal_of(seal)["length"], now
        # An older release may have kept a value that is now known to be a secret.
        bound = differences(*({name: blanked(value) for name, value in side.items()} for side in sides))
        if weights == seal_of(seal)["weights_sha256"]:  # the script has loaded the checkpoint itself
            bound.pop("model.start", None)
        longer = {name: values for name, values in bound.items() if is_extension(name, *values)}
        if refused := {name: values for name, values in bound.items() if not (extend and name in longer)}:
            fix = "pass --extend (extend=True) to go on for longer" if refused == longer else "undo that"
            if values := [value for name in refused if (value := split_name(name)[1])]:
                fix += f", or if it is the grader's own state say so with @vouchrl.stateful({values[0]!r})"
            raise InputError(f"cannot resume {self._home}: {in_words(refused)}; {fix}, {start_anew(seal)}")
        self._changes = longer | differences(old["recorded"], self.plan["recorded"])

    def start(self, save_start: Callable[[Path], None], adopted: Adopted | None) -> None:
        self._clear_staging()
        if adopted is not None:
            adopted.copy_to(self._staging / layout.ADOPTED)
        for name, data in self._binding.inputs.items():
            write_atomically(self._staging / layout.INPUTS / name, data)
        save_start(self._staging / layout.START)
        files = {name: file_digest(self._staging / name) for name in entries(self._staging)}
        plan: Plan = {**self.plan, "adopted": adopted.as_json() if adopted else None, "files": files}
        if adopted is not None and adopted.parent is not None:
            plan["parent"] = adopted.parent
        text = json.dumps(plan, indent=1, sort_keys=True, allow_nan=False)
        (self._staging / layout.PLAN).write_text(text + "\n")
        sync_tree(self._staging)  # before the old run goes, so that the folder is without a run for the shortest time
        self._set_aside([*self._saved_entries(), *self._own_entries()])
        self._find_foreign()
        self._move_in()
        self.ledger = LedgerWriter(self.folder, origin(plan))
        note(self.folder, "start", passed_over=self._passed_over)
        if "parent" in plan:
            log.info("starting from %s", adopted and adopted.source)
        elif adopted is not None:
            log.warning("going on from %s; the run vouches for nothing up to step %d", adopted.source, adopted.step)

    def resume(self, seal: Record) -> None:
        step = seal_of(seal)["step"]
        own = self.folder / layout.checkpoint_name(step)
        self._clear_staging()
        altered = []
        if not self._home.samefile(self.folder):
            self._fork(seal)
        else:
            altered = self._take_over(step)
            self._rewind(step, keep=own.exists() and own.samefile(seal.path.parent))
            if not own.exists():
                shutil.copytree(seal.path.parent, self._staging / own.name)
                self._move_in()
        (self.folder / layout.held_out_file("after")).unlink(missing_ok=True)
        self._find_foreign()
        self.seal = read_record(own / layout.SEAL)
        write_atomically(layout.kept_seal(self.folder, step), self.seal.path.read_bytes())
        self.ledger = LedgerWriter(self.folder, origin(read_plan(self.folder)), seal_of(seal)["ledger"])
        log.info("resuming from %s", own)
        if moved := {name: values for name, values in self._changes.items() if name.startswith(_ROUNDING)}:
            log.warning("%s, so the run may round differently from here on", in_words(moved))
        note(self.folder, "resume", step=step, changes=self._changes, passed_over=self._passed_over, altered=altered)

    def _old_record(self) -> Record | None:
        with contextlib.suppress(CheckFailed):
            return read_record(self.folder / RECORD)
        return None

    def _saved_entries(self, record: Record | None = None) -> list[Path]:
        """The files that a script saved beside the run's own, according to the last record."""
        record, own = record or self._old_record(), {*(path.name for path in self._own_entries()), layout.CARD}
        names = {name.partition("/")[0] for name in record.files} if record else set()
        return [path for path in sorted(self.folder.iterdir()) if path.name in names - own]

    def _take_over(self, step: int) -> list[str]:
        """Keep what has changed since the last record out of the next one.

        Returns the changed files that have to be signed all the same.
        """
        if (record := self._old_record()) is None:
            return []
        saved = self._saved_entries(record)
        was_finished = record.predicate["step"] == step and record.predicate["status"] == "finished"
        if not was_finished or self._changes.keys() & LENGTH:
            self._set_aside(saved)  # a model among them is about to be out of date
        else:
            tops = {path.name for path in saved}
            kept = [name for name in entries(self.folder) if name.partition("/")[0] in tops and name in record.files]
            self._carried = {name: (record.files[name], (self.folder / name).lstat().st_mtime_ns) for name in kept}
        if record.predicate["signer"]["gpg"]:
            log.warning("the record is written anew, and gets a gpg signature only with --sign")
        if is_plain_file(own := self.folder / layout.LOG) and file_digest(own) == record.files.get(layout.LOG):
            return []
        log.warning("%s has changed since it was signed, and now says so", layout.LOG)
        return [layout.LOG]

    def _find_foreign(self) -> None:
        ours = {*(path.name for path in self._own_entries()), *(name.partition("/")[0] for name in self._carried)}
        ours |= {LOCK, layout.STAGING, *([layout.CARD] if (self.folder / layout.PLAN).exists() else [])}
        self._foreign = sorted(path.name for path in self.folder.iterdir() if path.name not in ours)

    def _rewind(self, step: int, keep: bool) -> None:
        """Set aside the checkpoints past `step`, and that of `step` itself unless it is to be kept."""
        later = [number for number in layout.folder_steps(self.folder) if number > step - (not keep)]
        closing = [self.folder / name for name in _CLOSING]
        if later:
            place = self._set_aside([*closing, *(self.folder / layout.checkpoint_name(n) for n in reversed(later))])
            shutil.copytree(self.folder / layout.LEDGER, place / layout.LEDGER)
        seals = [layout.kept_seal(self.folder, n) for n in reversed(layout.sealed_steps(self.folder)) if n > step]
        for path in [*closing, *seals]:
            path.unlink(missing_ok=True)

    def _fork(self, seal: Record) -> None:
        """Copy another folder's run up to `seal`, which leaves that one as it is."""
        step = seal_of(seal)["step"]
        for name in _PARTS:
            if (part := self._home / name).exists():
                (shutil.copytree if part.is_dir() else shutil.copyfile)(part, self._staging / name)
        for number in layout.sealed_steps(self._staging):
            if number > step:
                layout.kept_seal(self._staging, number).unlink()
        shutil.copytree(seal.path.parent, self._staging / layout.checkpoint_name(step))
        self._set_aside([*self._saved_entries(), *self._own_entries()])
        self._move_in()

    def keep_probe(self, record: Path) -> None:
        """Copy a probe's record into the run. Each launch has its own, since it may be on other nodes."""
        number = max((int(folder.name) for folder in layout.probe_folders(self.folder)), default=0) + 1
        shutil.copytree(record, self._staging / layout.PROBES)
        (self.folder / layout.PROBES).mkdir(exist_ok=True)
        (self._staging / layout.PROBES).rename(self.folder / layout.PROBES / str(number))

    def seal_checkpoint(self, step: int, weights: str | None, resumable: bool) -> Seal:
        """Seal the checkpoint that was written in the staging folder, and only then give it its name."""
        name, plan = layout.checkpoint_name(step), file_digest(self.folder / layout.PLAN)
        self.ledger.settle()
        facts: Seal = {
            "step": step,
            "weights_sha256": weights,
            "resumable": resumable,
            "plan": plan,
            "previous": self.seal.sha256 if self.seal else plan,
            "ledger": self.ledger.position(),
            "length": {setting: self.plan["bound"][setting] for setting in LENGTH},
        }
        share_like_folder((self._staging / name).rglob("*"))
        sync_tree(self._staging / name)
        staged = write_record(self._staging / name, "checkpoint", facts, name=layout.SEAL, unsealed=[layout.CARD])
        write_atomically(layout.kept_seal(self.folder, step), staged.path.read_bytes())
        if (early := self.folder / name).is_dir():  # a callback made it, and its files count as added
            for path in [path for path in early.iterdir() if not (staged.path.parent / path.name).exists()]:
                path.rename(staged.path.parent / path.name)
            shutil.rmtree(early)
        staged.path.parent.rename(self.folder / name)
        self.seal = read_record(self.folder / name / layout.SEAL)
        sync(self.folder)
        return facts

    def warn_if_checkpoint_changed(self) -> None:
        """Say at once if a callback has changed the newest checkpoint, and not only when it is needed."""
        if self.seal is None:
            return
        sealed_at = self.seal.path.stat().st_mtime_ns
        for name, sha256 in self.seal.files.items():
            path = self.seal.path.parent / name
            if not is_plain_file(path) or (path.stat().st_mtime_ns >= sealed_at and file_digest(path) != sha256):
                log.warning("a callback changed %s, so the run cannot resume from there; it may only add files", path)
                return

    def best_step(self) -> int | None:
        """The step of the best checkpoint, according to the trainer state in the newest one."""
        assert self.seal is not None
        best: int | None = json.loads(self.seal.path.with_name(layout.TRAINER_STATE).read_bytes())["best_global_step"]
        return best

    def prune(self, limit: int | None, best: int | None) -> None:
        """Remove the oldest checkpoints beyond `limit`, but never the newest, the best or one that an alarm names."""
        steps = layout.checkpoint_steps(self.folder)
        surplus = max(len(steps) - limit, 0) if limit and limit > 0 else 0
        named = {alarm["checkpoint"] for alarm in read_alarms(self.folder)} if surplus else set()
        for step in [one for one in steps[:-1] if one != best and layout.checkpoint_name(one) not in named][:surplus]:
            # Renamed first, so that a kill leaves no half of a checkpoint.
            shutil.rmtree((self.folder / layout.checkpoint_name(step)).rename(self._staging / f"pruned-{step}"))

    def close(self, status: str, facts: Mapping[str, Any], gpg_key: str | None) -> Record:
        plan = read_plan(self.folder)
        self._clear_staging()
        self.ledger.settle()
        step, newest = self.ledger.position()["step"], seal_of(self.seal)["step"] if self.seal else 0
        for number in layout.sealed_steps(self.folder):
            if number > newest:  # its checkpoint never got its name
                layout.kept_seal(self.folder, number).unlink()
        if last_event(self.folder).get("event") != "end":
            note(self.folder, "end", step=step, status=status)
        is_tracked = bool(self.plan["recorded"].get("grpo.report_to"))
        unsealed = [name for name in _TRACKERS if is_tracked]
        unsealed += [name for name in (*_TRACKERS, *self._foreign, layout.SET_ASIDE) if (self.folder / name).exists()]
        logs = [layout.graders_log(rank) for rank in range(plan["bound"]["world_size"])]
        # Another rank may yet write its own, if this one is the first to fail.
        unsealed += [name for name in logs if (self.folder / name).exists() or (name != logs[0] and status == "failed")]
        last_seal = self.seal.sha256 if self.seal else file_digest(self.folder / layout.PLAN)
        facts = {**facts, "status": status, "step": step, "ledger_head": self.ledger.head, "last_seal": last_seal}
        facts |= {"audit": plan["audit"], "alarms": read_alarms(self.folder)}
        known = plan["files"] | self._sealed_files()
        unsealed += self._added_links(known, unsealed)
        for name, (sha256, written) in self._carried.items():
            if (path := self.folder / name).exists() and path.lstat().st_mtime_ns == written:
                known[name] = sha256
        record = write_record(self.folder, "run", facts, unsealed=unsealed, known=known, gpg_key=gpg_key)
        # Such as the weights that a callback has added. Any other file has the mode that its writer chose.
        share_like_folder(self.folder / name for name in record.files if name.endswith(".safetensors"))
        self._staging.rmdir()
        return record

    def _added_links(self, known: Mapping[str, str], unsealed: list[str]) -> list[str]:
        """The links that others added, such as a callback's `latest`. A record can list plain files only."""
        added = (name for name in entries(self.folder, [*_PARTS, *unsealed]) if name not in known)
        return [name for name in added if not is_plain_file(self.folder / name)]

    def _sealed_files(self) -> dict[str, str]:
        files: dict[str, str] = {}
        for name in map(layout.checkpoint_name, layout.checkpoint_steps(self.folder)):
            with contextlib.suppress(CheckFailed):  # verifying the run will name a damaged seal
                seal = read_record(self.folder / name / layout.SEAL)
                files |= {f"{name}/{file}": sha256 for file, sha256 in seal.files.items()}
        return files

    def _own_entries(self) -> list[Path]:
        """The run's own files and folders, in an order in which they can be removed safely."""
        checkpoints = map(layout.checkpoint_name, reversed(layout.folder_steps(self.folder)))
        return [path for name in (*_CLOSING, *checkpoints, *_PARTS) if (path := self.folder / name).exists()]

    def _clear_staging(self) -> None:
        self._staging.mkdir(exist_ok=True)
        partial = [self.folder / (name + PARTIAL) for name in _CLOSING]
        for path in [*self._staging.iterdir(), *partial, *(self.folder / layout.SEALS).glob(f"*{PARTIAL}")]:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def _move_in(self) -> None:
        """Move all that is staged into the folder, the plan last."""
        share_like_folder(self._staging.rglob("*"))
        sync_tree(self._staging)
        for path in sorted(self._staging.iterdir(), key=lambda path: path.name == layout.PLAN):
            path.rename(self.folder / path.name)
        sync(self.folder)

    def _set_aside(self, paths: Iterable[Path]) -> Path:
        taken = [int(path.name) for path in (self.folder / layout.SET_ASIDE).glob("*") if path.name.isdecimal()]
        place = self.folder / layout.SET_ASIDE / str(max(taken, default=0) + 1)
        if present := [path for path in paths if path.exists()]:
            place.mkdir(parents=True)
            log.warning("what this run cannot go on from is kept in %s", place)
            for path in present:
                path.rename(place / path.name)
        return place
