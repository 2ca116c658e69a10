"""Whether a checkpoint's weights are those that its seal names. It loads a model only if the files cannot tell."""

import contextlib
from pathlib import Path

from vouchrl.core.errors import MALFORMED, CheckFailed, InputError, described
from vouchrl.evidence.claims import OF_A_RUN, Claims
from vouchrl.evidence.record import RECORD, Record, read_record
from vouchrl.runs import layout
from vouchrl.runs.checkpoints import as_sealed
from vouchrl.runs.model_files import check_model_files
from vouchrl.runs.plans import Plan, read_plan
from vouchrl.runs.weight_files import stored_digest
from vouchrl.train.compat import require_supported


def weights_fault(plan: Plan, seal: Record, base: str | None) -> str | None:
    folder, expected = seal.path.parent, seal.predicate["weights_sha256"]
    if expected is None and plan["against_replay"]:  # sharded weights have no digest
        return None
    with as_sealed(folder) as sealed:
        with contextlib.suppress(OSError, *MALFORMED):
            if stored_digest(sealed, folder.absolute().parent / layout.START, plan["model"]["not_trained"]) == expected:
                return None
        require_supported()
        from vouchrl.train.digests import trained_digest
        from vouchrl.train.run_weights import load_weights

        try:
            is_same = trained_digest(load_weights(plan, sealed, base)) == expected
        except Exception as error:  # a model that is absent or damaged shows as whatever its loader raises
            return f"{folder.name} does not load ({described(error)}); --model can name an adapter's base model"
    return None if is_same else f"{folder.name} does not load as the weights that its seal names"


def checkpoint_fault(folder: Path) -> str | None:
    """How the model in `folder` differs from what was sealed, if `folder` is a run's checkpoint or an export."""
    try:
        if not (folder / layout.SEAL).exists():
            is_signed = (record := folder / RECORD).is_file()
            return next(iter(read_record(record).file_problems()), None) if is_signed else None
        seal = read_record(folder / layout.SEAL)
        if problems := seal.file_problems(may_be_added=lambda name: True):
            return problems[0]
        if not (run := folder.absolute().parent).joinpath(layout.PLAN).is_file():
            return None
        plan, claim = read_plan(run), Claims(OF_A_RUN)["model"]
        if (run / RECORD).is_file():
            check_model_files(read_record(run / RECORD), plan, claim)
        return next(iter(claim.problems), None) or weights_fault(plan, seal, None)
    except (CheckFailed, InputError) as error:
        return str(error)
    except (OSError, *MALFORMED) as error:
        return f"its run is malformed ({described(error)})"
