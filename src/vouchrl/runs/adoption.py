"""Starting a run from a checkpoint that is not its own, such as one that stock TRL wrote. It keeps a copy."""

import contextlib
import json
import shutil
from pathlib import Path
from typing import Any

from vouchrl.core.errors import MALFORMED, CheckFailed, InputError
from vouchrl.core.text import StrPath
from vouchrl.evidence.files import file_digest, file_digests, is_plain_file
from vouchrl.evidence.record import Record
from vouchrl.runs import layout
from vouchrl.runs.checkpoints import locate
from vouchrl.runs.parents import link_to, parent_of, relative_place
from vouchrl.runs.plans import Parent, read_plan

_NOT_COPIED = ("training_args.bin",)  # no loader reads it, and it can hold a token


def is_stock(checkpoint: Path) -> bool:
    """Whether stock TRL wrote `checkpoint`. One of ours is still recognised after its seal has been removed."""
    signs = (checkpoint / layout.SEAL, checkpoint.parent / layout.SEALS, checkpoint.parent / layout.STEPS)
    return not any(path.exists() for path in signs) and not any(checkpoint.glob(layout.grpo_state_name("*")))


def stock_checkpoints(folder: Path) -> list[Path]:
    """The checkpoints in `folder` that stock TRL wrote, oldest first."""
    return list(filter(is_stock, (folder / layout.checkpoint_name(step) for step in layout.checkpoint_steps(folder))))


def _adoption(run: Path) -> tuple[str, dict[str, str]] | None:
    """The source and the files' digests of the checkpoint that `run` began from, if it began from one."""
    with contextlib.suppress(CheckFailed):
        if adopted := (plan := read_plan(run)).get("adopted"):
            inside = f"{layout.ADOPTED}/"
            return adopted["source"], {
                n.removeprefix(inside): d for n, d in plan["files"].items() if n.startswith(inside)
            }
    return None


def named_checkpoint(run: Path, name: StrPath) -> Path | None:
    """The checkpoint that `name` means, or None if the run began from it and should now resume from its own."""
    source, files = _adoption(run) or ("", {})
    try:
        checkpoint = locate(run, name).absolute()
    except InputError:
        if source and Path(name).name == Path(source).name:  # it has been set aside, or removed
            return None
        raise
    state = checkpoint / layout.TRAINER_STATE
    if source and is_stock(checkpoint) and is_plain_file(state) and file_digest(state) == files.get(state.name):
        return None
    return checkpoint


class Adopted:
    """A checkpoint, which is copied into the run that starts from it. A stock one has no `parent`."""

    def __init__(self, folder: Path, source: str, names: list[str], parent: Parent | None = None) -> None:
        self.folder, self.source, self.names, self.parent = folder, source, names, parent
        try:
            self.step = int(json.loads((folder / layout.TRAINER_STATE).read_bytes())["global_step"])
        except (OSError, *MALFORMED) as error:
            raise InputError(
                f"{folder} is not a trainer's checkpoint: it has no whole {layout.TRAINER_STATE}"
            ) from error

    @classmethod
    def of(cls, checkpoint: Path) -> "Adopted":
        files = (path for path in sorted(checkpoint.rglob("*")) if path.is_file() and path.name not in _NOT_COPIED)
        return cls(checkpoint, str(checkpoint), [path.relative_to(checkpoint).as_posix() for path in files])

    @classmethod
    def sealed(cls, seal: Record, child: Path) -> "Adopted":
        folder = seal.path.parent
        return cls(folder, str(folder), [*seal.files, layout.SEAL], link_to(seal, relative_place(seal, child)))

    @classmethod
    def kept_in(cls, run: Path) -> "Adopted | None":
        """The checkpoint that `run` began from, if any. A launch uses it when the run has none of its own."""
        if (adoption := _adoption(run)) is None:
            return None
        (source, files), folder = adoption, run / layout.ADOPTED
        if file_digests(folder, files) != files:
            raise CheckFailed(f"{folder} has changed since the run began from it; use another folder")
        return cls(folder, source, list(files), parent_of(run))

    def as_json(self) -> dict[str, Any]:
        return {"source": self.source, "step": self.step}

    def copy_to(self, target: Path) -> None:
        for name in self.names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.folder / name, target / name)
