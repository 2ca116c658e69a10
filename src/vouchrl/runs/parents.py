"""Starting a run from a sealed checkpoint of another, its parent, with other settings or rewards."""

import os
from pathlib import Path
from typing import Any

from vouchrl.core.errors import CheckFailed, InputError
from vouchrl.core.text import StrPath
from vouchrl.evidence.files import file_digest, is_plain_file
from vouchrl.evidence.keys import key_id
from vouchrl.evidence.record import Record
from vouchrl.runs import layout
from vouchrl.runs.alarms import checkpoint_before_hacks
from vouchrl.runs.checkpoints import seal_of, valid_seal
from vouchrl.runs.plans import Parent, Plan, differences, in_words, read_plan

# The checkpoint's tensors mean something else, or do not load, once one of these has changed.
_KEPT = ("model.config", "model.frozen", "grpo.optim", "grpo.fsdp", "grpo.deepspeed", "lora.")
_FREE = ("lora.lora_dropout",)


def link_to(seal: Record, run: str) -> Parent:
    facts = seal_of(seal)
    return {
        "seal_sha256": seal.sha256,
        "step": facts["step"],
        "weights_sha256": facts["weights_sha256"],
        "signer": key_id(seal.key),
        "run": run,
    }


def relative_place(seal: Record, child: Path) -> str:
    return os.path.relpath(seal.path.resolve().parent.parent, child.resolve())


def parent_of(run: Path) -> Parent | None:
    try:
        return read_plan(run).get("parent")
    except CheckFailed:
        return None


def parent_seal(run: Path, checkpoint: StrPath) -> Record | None:
    """The seal of `checkpoint` for `run` to start from, or None if it has done so and is to resume from its own."""
    path, link = Path(checkpoint), parent_of(run)
    if link is not None:
        is_pruned = not path.exists() and path.resolve() == (run / link["run"]).resolve() / path.name
        is_same = is_plain_file(path / layout.SEAL) and file_digest(path / layout.SEAL) == link["seal_sha256"]
        if is_same or (is_pruned and path.name == layout.checkpoint_name(link["step"])):
            return None
    if not path.is_dir():
        raise InputError(f"{path}: no such checkpoint")
    if steps := layout.checkpoint_steps(path):
        example = checkpoint_before_hacks(path) or layout.checkpoint_name(steps[0])
        raise InputError(f"{path} is a run; name one of its checkpoints, such as {example}")
    home = path.resolve().parent
    if not (path / layout.SEAL).exists() and not (home / layout.PLAN).exists():
        raise InputError(f"{path} is not a sealed checkpoint; for one of stock TRL, use --resume-from-checkpoint")
    if home == run.resolve() or home in run.resolve().parents:
        raise InputError(f"a run from {path} needs a folder of its own, outside its parent's; choose another --out")
    if layout.checkpoint_steps(run) or link is not None:
        raise InputError(f"{run} holds a run that did not begin from {path}; use another folder")
    return valid_seal(home, path.resolve())


def require_fit(seal: Record, plan: Plan) -> None:
    """Refuse a new run whose model or optimiser is not the one that the checkpoint belongs to."""

    def kept(bound: dict[str, Any]) -> dict[str, Any]:
        return {n: v for n, v in bound.items() if (n in _KEPT or n.startswith(_KEPT[-1])) and n not in _FREE}

    checkpoint = seal.path.parent
    old, new = kept(read_plan(checkpoint.parent)["bound"]), kept(plan["bound"])
    if changes := {name: sides for name, sides in differences(old, new).items() if name in old and name in new}:
        raise InputError(f"cannot start from {checkpoint}: {in_words(changes)}, and its weights depend on that")
    require_steps_after(seal, plan["grpo"]["max_steps"])


def require_steps_after(seal: Record, max_steps: int) -> None:
    if 0 < max_steps <= (step := seal_of(seal)["step"]):
        raise InputError(
            f"a run from {seal.path.parent} goes on counting from step {step}, so max_steps must be above that"
        )
