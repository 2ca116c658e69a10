"""The model to ship: weights, tokenizer, a card and a signed link to the run, with none of the run's text."""

import contextlib
import json
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vouchrl.core.errors import CheckFailed, InputError, described
from vouchrl.core.extras import EXTRAS, absent
from vouchrl.evidence.claims import OF_A_RUN, Claims
from vouchrl.evidence.files import new_folder, share_like_folder
from vouchrl.evidence.keys import key_id
from vouchrl.evidence.record import RECORD, Record, read_record, write_record
from vouchrl.runs import layout
from vouchrl.runs.model_files import has_weights
from vouchrl.runs.plans import Plan, origin, read_plan
from vouchrl.runs.reported import are_held_out
from vouchrl.train.compat import require_supported
from vouchrl.train.sealed_model import weights_fault
from vouchrl.train.task_checks import check_without_model

_TRAINING_STATE = re.compile(
    r"README\.md|seal\.json|(trainer|entropy_ctrl)_state\.json|training_args\.bin|.*\.pth?|.*/.*"
    r"|(optimizer|scheduler|pytorch_model_fsdp).*\.bin|latest|zero_to_fp32\.py"
)
_OF_FSDP = ("pytorch_model_fsdp_0/.metadata", "pytorch_model_fsdp.bin")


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
            if not _TRAINING_STATE.fullmatch(name):
                shutil.copyfile(checkpoint / name, staged / name)
        if not has_weights(seal.files):
            _gather(plan, seal, staged, model)
        if merge:
            _merge(plan, staged, model)
        if not absent(*EXTRAS["train"]):
            with _refusing("the export does not load") as models:
                models.require_loadable(plan, staged, model)
        share_like_folder(staged.iterdir())
        link = {"record_sha256": record.sha256, "signer": key_id(record.key), "seal_sha256": seal.sha256}
        link |= {name: seal.predicate[name] for name in ("step", "weights_sha256")}
        (staged / layout.CARD).write_text(_card(plan, record, link, merge, claims.warnings), encoding="utf-8")
        write_record(staged, "export", {"run": link, "merged": merge}, gpg_key=sign)
        staged.replace(out)
    return out


@contextlib.contextmanager
def _refusing(what: str, advice: str = "") -> Iterator[Any]:
    """Yields `exported_model`, which imports torch."""
    require_supported()
    from vouchrl.train import exported_model

    try:
        yield exported_model
    except Exception as error:  # a model that is absent or damaged shows as whatever its loader raises
        raise InputError(f"{what}: {described(error)}{advice}") from error


def _gather(plan: Plan, seal: Record, staged: Path, model: str | None) -> None:
    checkpoint, quoted = seal.path.parent, shlex.quote(str(seal.path.parent))
    if "zero_to_fp32.py" in seal.files:
        raise InputError(
            f"{checkpoint} has DeepSpeed's shards, which are pickles that can run code; if you trust the run, gather "
            f"them with: python {quoted}/zero_to_fp32.py {quoted} OUT --safe_serialization"
        )
    if not (saved := next((name for name in _OF_FSDP if name in seal.files), None)):
        raise InputError(f"{checkpoint} has no weights that can be exported: neither a model's files nor FSDP's")
    advice = f"; to try by hand, run: accelerate merge-weights {quoted}/{_OF_FSDP[0].partition('/')[0]} OUT"
    with _refusing(f"cannot gather the shards of {checkpoint}", advice) as models:
        models.write_gathered(plan, checkpoint / saved.partition("/")[0], staged, model)


def _merge(plan: Plan, staged: Path, model: str | None) -> None:
    with _refusing("cannot merge", "; --model can name the base model") as models:
        whole = models.merged(plan, staged, model)
        for file in staged.glob("adapter_*"):
            file.unlink()
        whole.save_pretrained(staged)


def _card(plan: Plan, record: Record, link: dict[str, Any], merged: bool, warnings: list[str]) -> str:
    source = plan["model"]["source"]
    base = source if source and not Path(source).is_absolute() else None  # a folder means nothing to others
    is_adapter = plan["lora"] is not None and not merged
    lines = ["---", f"library_name: {'peft' if is_adapter else 'transformers'}", "tags: [trl, grpo, vouchrl]"]
    lines += [f"base_model: {json.dumps(base)}"] if base else []
    lines += ["---", "", f"# {'Adapter' if is_adapter else 'Model'} trained with GRPO for {link['step']} steps", ""]
    if is_adapter and (quantisation := plan["model"].get("quantisation")):
        lines += [f"It was trained on the base model in 4 bits, with `{json.dumps(quantisation)}`.", ""]
    if parent := plan.get("parent"):
        lines += [f"The run began at step {parent['step']} of another, from the seal `{parent['seal_sha256']}`.", ""]
    elif first := origin(plan).step:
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
