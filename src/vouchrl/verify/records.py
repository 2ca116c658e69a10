"""`verify`: the checks of every record's signature and files, and the choice of further checks by its kind."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from vouchrl.core.errors import CheckFailed, InputError, one_line
from vouchrl.core.text import StrPath
from vouchrl.evidence.claims import OF_A_RESULT, OF_A_RUN, OF_ANY_RECORD, Claim, Claims
from vouchrl.evidence.files import file_digests
from vouchrl.evidence.keys import key_id
from vouchrl.evidence.record import GPG_SIGNATURE, RECORD, REPORT, RESULT, Record, read_record
from vouchrl.runs import layout
from vouchrl.runs.events import is_unsealed_run
from vouchrl.runs.model_files import has_weights
from vouchrl.verify.check_results import check_result
from vouchrl.verify.runs import Options, check_claims
from vouchrl.verify.signers import check_signer


def record_path(path: StrPath) -> Path:
    """The record that `path` means: itself, or that of a run, an export or a checkpoint."""
    path = Path(path)
    if path.is_file() and path.name in (RECORD, layout.SEAL):
        return path
    if not path.is_dir():
        raise InputError(f"{path}: {'not a record or its folder' if path.exists() else 'no such folder'}")
    if (path / layout.SEAL).exists() and not (path / RECORD).exists():
        return path / layout.SEAL
    if not any((path / name).exists() for name in (RECORD, layout.PLAN)):
        raise InputError(f"{path} has no {RECORD}")
    return path / RECORD


def verify(
    path: StrPath,
    *,
    key: StrPath | None = None,
    replay: int | Literal["all"] | None = None,
    regrade: bool = False,
    gym_url: str | None = None,
    model: str | None = None,
    reward: Sequence[str] = (),
    nonce: str | None = None,
    full: bool = False,
    spot: int | None = None,
    data: StrPath | Sequence[StrPath] = (),
    parent: StrPath | Sequence[StrPath] = (),
) -> dict[str, Any]:
    """Check the record at `path`, and say of each of its claims whether it holds, fails, or was not decided or checked.

    `full` checks every claim of a run, and `spot` replays that many spans, drawn at random. Only `full` and `regrade`
    execute code from the run. `gym_url`, `model`, `reward`, `data` and `parent` say where its server, named model,
    graders, data and ancestors are, if the run cannot. `nonce` is the challenge that a probe must carry.
    """
    if replay is not None and replay != "all" and (not isinstance(replay, int) or replay < 1):
        raise InputError(f"--replay takes a number of steps or 'all', not {replay!r}")
    if spot is not None and (not isinstance(spot, int) or spot < 1):
        raise InputError(f"--spot takes a number of spans, not {spot!r}")
    if (spot and replay) or (full and isinstance(replay, int)):
        raise InputError(f"--replay {replay} and {'--spot' if spot else '--full'} choose different steps; give one")
    if (reward or gym_url) and not (regrade or full):
        raise InputError("--reward and --gym-url go with --regrade or --full")
    files, parents = ([one] if isinstance(one, str | os.PathLike) else one for one in (data, parent))
    for folder in map(Path, parents):
        if not (folder / layout.PLAN).is_file():
            raise InputError(f"--parent {folder}: {'not the folder of a run' if folder.exists() else 'no such folder'}")
    options = Options(
        full, spot, replay, regrade, gym_url, model, reward, files, [Path(one).resolve() for one in parents]
    )
    about: dict[str, Any] = {"kind": None, "signer": None, "replayed_steps": 0, "record_sha256": None}
    if Path(path).is_file() and Path(path).name not in (RECORD, layout.SEAL, RESULT, REPORT):
        claims = Claims(OF_A_RESULT)
        about |= {"kind": "probe", "path": os.fspath(path), **_verify_flat(Path(path), key, nonce, claims)}
    else:
        source = record_path(path)
        claims, found = _verify_folder(source, key, nonce, options)
        about |= {"path": str(source.parent), **found}
    if about["kind"] not in ("run", None) and (replay or regrade or spot):
        claims["files"].undecided.append(
            f"only a run can be replayed or regraded, and this is of kind {about['kind']!r}"
        )
    if about["kind"] not in ("probe", None) and nonce is not None:
        claims["files"].problem("it does not carry the given nonce")
    if "result" in claims and claims["result"].is_open and not claims.any_fails:
        claims["result"].is_shown = True
    return {**claims.as_json(), **about}


def _verify_folder(
    source: Path, key: StrPath | None, nonce: str | None, options: Options
) -> tuple[Claims, dict[str, Any]]:
    try:
        record = read_record(source)
    except CheckFailed as error:
        claims = Claims(OF_A_RUN if source.with_name(layout.PLAN).exists() else OF_ANY_RECORD)
        if is_unsealed_run(source):
            claims["files"].undecided.append(
                "the run is still going, or was killed; it gets its record when it next stops"
            )
        else:
            claims["files"].problem(str(error))
        return claims, {}
    has_result = record.kind in ("probe", "lineage") or RESULT in record.files
    table = OF_A_RUN if record.kind == "run" else OF_A_RESULT if has_result else OF_ANY_RECORD
    claims = Claims(table, options.required if record.kind == "run" else ())
    about = {"kind": record.kind, "signer": key_id(record.key), "record_sha256": record.sha256}
    _check_files(record, claims["files"])
    check_signer(source, record.envelope, record.key, record.predicate["signer"].get("gpg"), key, claims["signer"])
    if record.kind != "run" and (layout.PLAN in record.files or source.with_name(layout.LEDGER).is_dir()):
        claims["files"].problem(f"the folder holds a run, and its record is of kind {one_line(repr(record.kind), 40)}")
    elif record.kind == "export" and not has_weights(record.files):
        claims["files"].problem("the export has no weights; export its run again")
    elif record.kind == "run":
        if not claims.any_fails:
            _check_probes(record, claims["files"])
        about |= check_claims(record, claims, options, verify)
    elif record.kind == "lineage":
        from vouchrl.verify.lineages import check_lineage

        check_lineage(record, claims["result"])
    elif has_result and not claims.any_fails:
        about |= check_result(record, nonce, claims["result"])
    return claims, about


def _check_probes(run: Record, claim: Claim) -> None:
    for folder in layout.probe_folders(run.path.parent):
        name = f"{layout.PROBES}/{folder.name}"
        if f"{name}/{RECORD}" not in run.files:
            continue
        found = verify(folder)
        if found["verdict"] != "pass" or found["kind"] != "probe":
            claim.problem(f"{name}: {[*found['problems'], *found['undecided'], 'it is no probe'][0]}")
        else:
            claim.checked.append(f"the figures of the fabric's probe in {name}, from its raw output")


def _check_files(record: Record, claim: Claim) -> None:
    added = _signed_by_run(record) if record.kind == "checkpoint" else []
    if added:
        claim.not_checked.append(f"what was added after sealing, which its run lists: {one_line(', '.join(added))}")
    problems = record.file_problems(may_be_added=lambda name: name in added)
    for problem in problems:
        claim.problem(problem)
    if not problems:
        claim.holds(f"the signature, and all {len(record.files)} files")
    names = [str(name) for name in record.predicate["unsealed"] if name not in (".lock", GPG_SIGNATURE)]
    if present := sorted(name for name in names if os.path.lexists(record.path.parent / name)):
        claim.not_checked.append(f"what is outside the seal: {one_line(', '.join(present))}")


def _signed_by_run(seal: Record) -> list[str]:
    """The files that were added to a checkpoint, and that the same key has signed in the record of its run."""
    folder = seal.path.absolute().parent
    added = sorted(seal.present() - seal.files.keys())
    with contextlib.suppress(CheckFailed):
        if added and (run := read_record(folder.parent / RECORD)).key == seal.key:
            signed = {name: run.files.get(f"{folder.name}/{name}") for name in added}
            found = file_digests(folder, added)
            links = [name for name in added if f"{folder.name}/{name}" in run.predicate["unsealed"]]
            return [name for name in added if name in links or found.get(name, "") == signed[name]]
    return []


def _verify_flat(path: Path, key: StrPath | None, nonce: str | None, claims: Claims) -> dict[str, Any]:
    from vouchrl.verify.probes import check_flat, probe_facts, read_flat

    stored = read_flat(path)
    carried = stored["vouchrl"].get("gpg") if isinstance(stored.get("vouchrl"), dict) else None
    check_signer(path, path.read_bytes(), None, carried, key, claims["signer"])
    claims["files"].not_made("a flat file has no list of files")
    return probe_facts(check_flat(stored, nonce, claims["result"]))
