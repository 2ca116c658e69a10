"""Following a run's link to its parent, whose steps led to the checkpoint that the run began from."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from vouchrl.core.errors import one_line
from vouchrl.evidence.claims import Claims
from vouchrl.evidence.files import file_digest, is_plain_file
from vouchrl.evidence.record import MISSING, Record, read_record
from vouchrl.runs import layout
from vouchrl.runs.alarms import inherited_hacks
from vouchrl.runs.checkpoints import seal_of
from vouchrl.runs.model_files import files_within
from vouchrl.runs.parents import link_to
from vouchrl.runs.plans import Plan, origin, read_plan
from vouchrl.runs.reported import ALARM, NOT_HELD_OUT

Verify = Callable[[Path, Sequence[Path]], dict[str, Any]]
"""Verifies a run, given where some of its ancestors are."""

# The child does not use these claims of its parent. The others say how the parent's steps came about.
_NOT_INHERITED = ("signer", "model", "held_out_tasks", "held_out_scores", "audit")
_OF_ITS_END = (ALARM, NOT_HELD_OUT)


def check_parent(record: Record, plan: Plan, claims: Claims, given: Sequence[Path], verify: Verify) -> dict[str, Any]:
    """`given` is where the reader says that some of its ancestors are. Returns further keys for `verify`'s JSON."""
    run, claim, link = record.path.parent, claims["start"], plan.get("parent")
    if link is None:
        if layout.SEAL in files_within(record, layout.ADOPTED):
            claim.problem("the run began from a sealed checkpoint, and its plan names no parent")
        claim.undecided += [f"start: {path} is not a parent of {run}, which has none" for path in given]
        return {}
    seal = read_record(run / layout.ADOPTED / layout.SEAL)
    own = {name: record.files[f"{layout.ADOPTED}/{name}"] for name in files_within(record, layout.ADOPTED)}
    is_sealed = seal.kind == "checkpoint" and own == {**seal.files, layout.SEAL: seal.sha256}
    if not is_sealed or link_to(seal, link["run"]) != link or origin(plan).step != link["step"]:
        claim.problem(f"{layout.ADOPTED}/ is not the checkpoint that the plan names as its parent's")
        return {}

    def has_seal(folder: Path) -> bool:
        return is_plain_file(kept := layout.kept_seal(folder, link["step"])) and file_digest(kept) == seal.sha256

    usual, steps = (run.resolve() / link["run"]).resolve(), f"steps 1 to {link['step']}"
    if (folder := next(filter(has_seal, [*given, usual]), None)) is None:
        if given or (usual / layout.PLAN).exists():
            other = one_line(str([*given, usual][0]))
            claim.undecided.append(f"start: {other} is not the run whose checkpoint of step {link['step']} began {run}")
        else:
            claim.cannot(f"{steps} are its parent's, which is no longer {one_line(str(usual))}; --parent says where")
        _not_shown_held_out(claims)
        return {"parent": {**link, "path": None, "verdict": None}}
    found = verify(folder, [path for path in given if path != folder])
    theirs = {entry["name"]: entry for entry in found["claims"]}
    if found["problems"] and all(problem.endswith(MISSING) for problem in found["problems"]):
        claim.cannot(f"{steps} are those of {folder}, where {found['problems'][0]}")
        _not_shown_held_out(claims)
    elif found["verdict"] == "fail":
        claim.problem(f"its parent, {folder}, does not verify: {one_line(found['problems'][0], 200)}")
    elif theirs["files"]["status"] != "holds":
        claim.cannot(f"{steps} are those of {folder}: {theirs['files']['how']}")
        _not_shown_held_out(claims)
    elif file_digest(folder / layout.PLAN) != seal_of(seal)["plan"]:
        claim.problem(f"the checkpoint was not sealed under the plan of {folder}")
    else:
        _inherit(plan, folder, found, claims)
    return {"parent": {**link, "path": str(folder), "verdict": found["verdict"]}}


def _not_shown_held_out(claims: Claims) -> None:
    if claims["held_out_tasks"].is_made:
        claims["held_out_tasks"].cannot("nothing shows that its parent did not train on them")


def _inherit(plan: Plan, folder: Path, found: dict[str, Any], claims: Claims) -> None:
    claim, step, old = claims["start"], origin(plan).step, read_plan(folder)
    theirs = {entry["name"]: entry for entry in found["claims"]}
    claim.checked.append(f"steps 1 to {step} are those of its parent, {folder}")
    if any(old["bound"][name] != plan["bound"][name] for name in ("model.start", "model.frozen")):
        claim.cannot("its parent began from another model than the one that this run names")
    for name, entry in theirs.items():
        if entry["status"] == "inconclusive" and name not in _NOT_INHERITED:
            claim.undecided.append(f"start: in its parent, {name}: {entry['how']}")
    if "parent" in found and found["parent"]["verdict"] is None:
        claim.cannot(f"in its parent, {theirs['start']['how']}")
    is_same = {name: old["bound"].get(name) == plan["bound"].get(name) for name in ("data", "eval_data", "env.schema")}
    has_same_rows = is_same["data"] and "data" in plan["bound"] and not origin(old).step
    has_same_tasks = is_same["eval_data"] and is_same["env.schema"] and theirs["held_out_tasks"]["status"] == "holds"
    if not (has_same_rows or has_same_tasks):
        _not_shown_held_out(claims)
    claims.warnings += inherited_hacks(folder, step)
    claims.warnings += [f"in its parent, {one}" for one in found["warnings"] if not one.startswith(_OF_ITS_END)]
