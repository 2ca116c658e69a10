"""The model to ship: weights, tokenizer, a card and a signed link to the run, with none of the run's text."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from vouchrl.core.errors import CheckFailed, InputError, described
from vouchrl.evidence.claims import OF_A_RUN, Claims
from vouchrl.evidence.files import new_folder, share_like_folder
from vouchrl.evidence.keys import key_id
from vouchrl.evidence.record import RECORD, Record, read_record, write_record
from vouchrl.runs import layout
from vouchrl.runs.checkpoints import as_sealed
from vouchrl.runs.plans import Plan, origin, read_plan
from vouchrl.runs.reported import are_held_out
from vouchrl.train.compat import require_supported
from vouchrl.train.sealed_model import weights_fault
from vouchrl.train.task_checks import check_without_model

_TRAINING_STATE = (layout.CARD, "entropy_ctrl_state.json", layout.TRAINER_STATE, "training_args.bin", layout.SEAL)


def export(run: Path, out: Path, *, merge: bool = False, model: str | None = None, sign: str | None = None) -> Path:
    """Write the run's newest checkpoint to `out`. `merge` folds an adapter into its base, which `model` can locate."""
    if not (run / RECORD).exists():
        raise InputError(f"{run} has no {RECORD}; export takes the folder of a run that has ended or stopped")
    new_folder(out, out)
    if run.resolve() in out.resolve().parents:
        raise InputError(f"{out} is inside the run, whose record would then no longer fit; choose another --out")
    record = read_record(run / RECORD)
    if record.kind != "run" or not (steps := layout.checkpoint_steps(run)):
        raise InputError(f"{run} has no checkpoint to export")
    claims = Claims(OF_A_RUN)
    claims["files"].problems += record.file_problems()
    check_without_model(record, claims, {}, may_search=True)
    if problems := claims.as_json()["problems"]:
        raise CheckFailed(f"{run} does not verify: {problems[0]}")
    plan, checkpoint = read_plan(run), run / layout.checkpoint_name(steps[-1])
    seal, merge = read_record(checkpoint / layout.SEAL), merge and plan["lora"] is not None
    if fault := weights_fault(plan, seal, model):
        raise CheckFailed(f"{run} does not verify: {fault}")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".export-") as scratch:
        staged = Path(scratch) / "model"
        staged.mkdir()
        for name in seal.files:
            is_state = name in _TRAINING_STATE or name.endswith((".pt", ".pth")) or "/" in name
            if not is_state and not (merge and name.startswith("adapter_")):
                shutil.copyfile(checkpoint / name, staged / name)
        if merge:
            with as_sealed(checkpoint) as sealed:
                _merged(plan, sealed, model).save_pretrained(staged)
            share_like_folder(staged.iterdir())
        link = {"record_sha256": record.sha256, "signer": key_id(record.key), "seal_sha256": seal.sha256}
        link |= {name: seal.predicate[name] for name in ("step", "weights_sha256")}
        (staged / layout.CARD).write_text(_card(plan, record, link, merge, claims.warnings), encoding="utf-8")
        write_record(staged, "export", {"run": link, "merged": merge}, gpg_key=sign)
        staged.replace(out)
    return out


def _merged(plan: Plan, checkpoint: Path, model: str | None) -> Any:
    require_supported()
    from vouchrl.train.run_weights import load_weights

    try:
        return load_weights(plan, checkpoint, model).merge_and_unload()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot merge: {described(error)}; --model can name the base model") from error


def _card(plan: Plan, record: Record, link: dict[str, Any], merged: bool, warnings: list[str]) -> str:
    source = plan["model"]["source"]
    base = source if source and not Path(source).is_absolute() else None  # a folder means nothing to others
    is_adapter = plan["lora"] is not None and not merged
    lines = ["---", f"library_name: {'peft' if is_adapter else 'transformers'}", "tags: [trl, grpo, vouchrl]"]
    lines += [f"base_model: {json.dumps(base)}"] if base else []
    lines += ["---", "", f"# {'Adapter' if is_adapter else 'Model'} trained with GRPO for {link['step']} steps", ""]
    if first := origin(plan).step:
        lines += [f"The run began from another trainer's checkpoint, and vouches for nothing up to step {first}.", ""]
    scores = {name: score for name, score in (record.predicate.get("eval") or {}).items() if score["mean"] is not None}
    if scores and link["step"] == record.predicate["step"]:
        is_held_out = are_held_out(scores, warnings)
        lines += [
            f"| {'Held-out reward' if is_held_out else 'Reward, on tasks seen in training'} | Mean |",
            "|---|---|",
        ]
        lines += [f"| {name} | {score['mean']:.3f} |" for name, score in scores.items()]
        lines += ["", "`constant` is the best constant answer. The scores are as the run reported them.", ""]
    lines += [
        f"The run's record has the SHA-256 digest `{link['record_sha256']}`.",
        "`record.json` here signs that digest together with these files; `vouchrl verify` on this folder checks them.",
    ]
    return "\n".join(lines) + "\n"
