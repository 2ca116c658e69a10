"""Telling whether a checkpoint can be resumed from."""

import logging
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict, cast

from vouchrl.core.errors import CheckFailed, InputError
from vouchrl.core.text import StrPath
from vouchrl.evidence.files import file_digest, is_plain_file
from vouchrl.evidence.record import Record, read_record
from vouchrl.runs import layout
from vouchrl.runs.alarms import checkpoint_before_hacks, read_alarms
from vouchrl.runs.ledger import Position, position_after
from vouchrl.runs.plans import origin, read_plan

log = logging.getLogger(__name__)


class Seal(TypedDict):
    """What a checkpoint's signed record says, besides the digests of its files."""

    step: int
    weights_sha256: str | None
    """None where the weights are sharded."""
    resumable: bool
    plan: str
    previous: str
    """The digest of the seal before this one, or of the plan."""
    ledger: Position
    length: dict[str, Any]
    """The settings that `--extend` may raise, as they were at this step."""


def seal_of(record: Record) -> Seal:
    return cast(Seal, record.predicate)


def start_anew(seal: Record) -> str:
    """The end of a message that refuses to resume from `seal`."""
    checkpoint = seal.path.parent
    if read_alarms(run := checkpoint.parent):
        if (name := checkpoint_before_hacks(run)) is None:
            return "or keep the change and use another folder; --start-from would inherit the hack of the run's alarm"
        checkpoint = run / name
    start = f"--start-from {shlex.quote(str(checkpoint))}"
    return f"or keep the change, use another folder and go on with {start} (start_from=...)"


def locate(run: Path, checkpoint: StrPath) -> Path:
    """The folder that `checkpoint` means: a name within the run, or a path."""
    for path in (run / checkpoint, Path(checkpoint)):
        if path.is_dir():
            return path
    raise InputError(f"{checkpoint}: no such checkpoint")


def valid_seal(run: Path, checkpoint: Path, expected_step: int | None = None) -> Record:
    """The checkpoint's seal, if its files, the plan and the ledger up to it are all as they were sealed."""
    try:
        seal = read_record(checkpoint / layout.SEAL)
        _check(run, seal, expected_step)
    except CheckFailed as error:
        raise CheckFailed(f"{checkpoint} cannot be resumed from: {error}") from error
    return seal


def _check(run: Path, seal: Record, expected_step: int | None) -> None:
    if seal.kind != "checkpoint":
        raise CheckFailed(f"{layout.SEAL} is not a checkpoint's")
    facts, name = seal_of(seal), seal.path.parent.name
    step = facts["step"]
    if expected_step not in (None, step):
        raise CheckFailed(f"it is of step {step}, not {expected_step}")
    if name.removeprefix("checkpoint-").isdecimal() and name != layout.checkpoint_name(step):
        raise CheckFailed(f"it holds another checkpoint's seal, that of step {step}")
    if not is_plain_file(run / layout.PLAN):
        raise CheckFailed(f"{run} has no {layout.PLAN}")
    if facts["plan"] != file_digest(run / layout.PLAN):
        raise CheckFailed(f"it was sealed under another {layout.PLAN} than that of {run}")
    if problems := seal.file_problems(may_be_added=lambda name: True):
        raise CheckFailed(problems[0])
    if not facts["resumable"]:
        raise CheckFailed("it was saved with save_only_model, and has no optimiser state")
    if position_after(run, origin(read_plan(run)), step) != facts["ledger"]:
        raise CheckFailed(f"the ledger up to step {step} is not the one that it was sealed with")


@contextmanager
def as_sealed(checkpoint: Path) -> Iterator[Path]:
    """A folder of links to the checkpoint's sealed files alone. A folder without a seal is given as it is.

    Loaders choose by the names that they find, so a file that a callback has added could change what they load.
    """
    if not (checkpoint / layout.SEAL).exists():
        yield checkpoint
        return
    seal = read_record(checkpoint / layout.SEAL)
    with tempfile.TemporaryDirectory() as scratch:
        view = Path(scratch, checkpoint.name)
        for name in seal.present() & seal.files.keys():
            (view / name).parent.mkdir(parents=True, exist_ok=True)
            (view / name).symlink_to((checkpoint / name).absolute())
        yield view


def newest_valid(run: Path) -> tuple[Record | None, list[str]]:
    """The newest valid checkpoint's seal, and why each newer one was passed over."""
    passed_over: list[str] = []
    for step in reversed(layout.checkpoint_steps(run)):
        try:
            return valid_seal(run, run / layout.checkpoint_name(step)), passed_over
        except CheckFailed as error:
            passed_over.append(f"{layout.checkpoint_name(step)}: {error.__cause__}")
            log.warning("passed over %s", passed_over[-1])
    return None, passed_over


def validate_checkpoint(output_dir: StrPath, checkpoint: StrPath, *, expected_step: int | None = None) -> Path:
    """The checkpoint's folder. Raises a `VouchError` that says why, if the run cannot be resumed from it."""
    return valid_seal(Path(output_dir), locate(Path(output_dir), checkpoint), expected_step).path.parent


def discover_resume_checkpoint(output_dir: StrPath) -> Path | None:
    """The newest checkpoint that the run can be resumed from, or None."""
    seal, _ = newest_valid(Path(output_dir))
    return None if seal is None else seal.path.parent
