"""Following a run's link to its parent, whose steps led to the checkpoint that the run began from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from vouchrl.core.errors import one_line
from vouchrl.core.text import StrPath
from vouchrl.evidence.claims import Claims
from vouchrl.evidence.files import file_digest, is_plain_file
from vouchrl.evidence.record import Record, read_record
from vouchrl.runs import layout
from vouchrl.runs.alarms import read_alarms
from vouchrl.runs.checkpoints import seal_of
from vouchrl.runs.model_files import files_within
from vouchrl.runs.parents import link_to
from vouchrl.runs.plans import Plan, origin, read_plan

# These say how the parent's steps came about. Its other claims are about its own end, which the child does not use.
_OF_THE_STEPS = ("files", "start", "tasks", "text", "samples", "rewards", "advantages", "updates")


def check_parent(
    record: Record, plan: Plan, claims: Claims, given: StrPath | None, verify: Callable[[Path], dict[str, Any]]
) -> dict[str, Any]:
    """`given` is where the reader says that the parent is. Returns further keys for `verify`'s JSON."""
    run, claim, link = record.path.parent, claims["start"], plan.get("parent")
    if link is None:
        if layout.SEAL in files_within(record, layout.ADOPTED):
            claim.problem("the run began from a sealed checkpoint, and its plan names no parent")
        return {}
    seal = read_record(run / layout.ADOPTED / layout.SEAL)
    own = {name: record.files[f"{layout.ADOPTED}/{name}"] for name in files_within(record, layout.ADOPTED)}
    is_sealed = seal.kind == "checkpoint" and own == {**seal.files, layout.SEAL: seal.sha256}
    if not is_sealed or link_to(seal, link["run"]) != link or origin(plan).step != link["step"]:
        claim.problem(f"{layout.ADOPTED}/ is not the checkpoint that the plan names as its parent's")
        return {}
    folder, steps = Path(given) if given else run.resolve() / link["run"], f"steps 1 to {link['step']}"
    kept, about = layout.kept_seal(folder, link["step"]), {**link, "path": None, "verdict": None}
    if not is_plain_file(kept) or file_digest(kept) != seal.sha256:
        if given or (folder / layout.PLAN).exists():
            claim.undecided.append(f"start: {steps}: the run where its parent should be has no such checkpoint")
        else:
            claim.cannot(f"{steps} are its parent's, which is not where it was; --parent can say where it is")
        _not_shown_held_out(claims)
        return {"parent": about}
    found = verify(folder := folder.resolve())
    theirs = {entry["name"]: entry for entry in found["claims"]}
    if found["verdict"] == "fail":
        claim.problem(f"its parent, {folder}, does not verify: {one_line(found['problems'][0], 200)}")
    elif theirs["files"]["status"] != "holds":
        claim.cannot(f"{steps} are those of {folder}: {theirs['files']['how']}")
        _not_shown_held_out(claims)
    elif file_digest(folder / layout.PLAN) != seal_of(seal)["plan"]:
        claim.problem(f"the checkpoint was not sealed under the plan of {folder}")
    else:
        _inherit(plan, folder, theirs, claims)
    return {"parent": about | {"path": str(folder), "verdict": found["verdict"]}}


def _not_shown_held_out(claims: Claims) -> None:
    if claims["held_out_tasks"].is_made:
        claims["held_out_tasks"].cannot("nothing shows that its parent did not train on them")


def _inherit(plan: Plan, folder: Path, theirs: dict[str, Any], claims: Claims) -> None:
    claim, step, old = claims["start"], origin(plan).step, read_plan(folder)
    claim.checked.append(f"steps 1 to {step} are those of its parent, {folder}, which verifies")
    if any(old["bound"][name] != plan["bound"][name] for name in ("model.start", "model.frozen")):
        claim.cannot("its parent began from another model than the one that this run names")
    if open_claims := [theirs[name] for name in _OF_THE_STEPS if theirs[name]["status"] == "inconclusive"]:
        claim.cannot(f"in its parent, {open_claims[0]['name']}: {open_claims[0]['how']}")
    is_same = {name: old["bound"].get(name) == plan["bound"].get(name) for name in ("data", "eval_data", "env.schema")}
    has_same_rows = is_same["data"] and "data" in plan["bound"] and not origin(old).step
    has_same_tasks = is_same["eval_data"] and is_same["env.schema"] and theirs["held_out_tasks"]["status"] == "holds"
    if not (has_same_rows or has_same_tasks):
        _not_shown_held_out(claims)
    for alarm in read_alarms(folder):
        if alarm["first_step"] <= step:
            claims.warnings.append(f"its parent had begun to use a hack by step {step}: {alarm['message']}")
