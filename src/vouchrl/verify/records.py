"""`verify`: the checks of every record's signature and files, and the choice of further checks by its kind."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from vouchrl.core.errors import CheckFailed, InputError, one_line
from vouchrl.core.text import StrPath
from vouchrl.evidence.files import file_digests
from vouchrl.evidence.findings import Findings
from vouchrl.evidence.keys import key_id
from vouchrl.evidence.record import GPG_SIGNATURE, RECORD, REPORT, RESULT, Record, read_record
from vouchrl.runs import layout
from vouchrl.runs.events import last_event
from vouchrl.runs.integrity import check_run
from vouchrl.verify.check_results import check_result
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
) -> dict[str, Any]:
    """Check the record at `path`, and say what was checked and what was not.

    Only `regrade` executes code from the run. `gym_url`, `model` and `reward` say where its server, base model and
    graders are, if the run cannot. `nonce` is the challenge that a probe must carry.
    """
    if replay is not None and replay != "all" and (not isinstance(replay, int) or replay < 1):
        raise InputError(f"--replay takes a number of steps or 'all', not {replay!r}")
    if (reward or gym_url) and not regrade:
        raise InputError("--reward and --gym-url go with --regrade")
    findings = Findings()
    about: dict[str, Any] = {"kind": None, "signer": None, "replayed_steps": 0, "record_sha256": None}
    if Path(path).is_file() and Path(path).name not in (RECORD, layout.SEAL, RESULT, REPORT):
        about |= {"kind": "probe", "path": os.fspath(path), **_verify_flat(Path(path), key, nonce, findings)}
    elif record := _read(source := record_path(path), findings):
        about |= {"kind": record.kind, "signer": key_id(record.key), "record_sha256": record.sha256}
        about["path"] = str(source.parent)
        check_signer(source, record.key, record.predicate["signer"].get("gpg"), key, findings)
        _check_files(record, findings)
        if record.kind == "run":
            check_run(record, findings)
            if not findings.problems:
                _check_probes(record, findings)
            about["replayed_steps"] = _check_further(record, findings, replay, regrade, gym_url, model, reward)
        elif record.kind == "lineage":
            from vouchrl.verify.lineages import check_lineage

            check_lineage(record, findings)
        elif (RESULT in record.files or record.kind == "probe") and not findings.problems:
            about |= check_result(record, nonce, findings)
    else:
        about["path"] = str(source.parent)
    if about["kind"] not in ("run", None) and (replay or regrade):
        findings.undecided.append(f"only a run can be replayed or regraded, and this is of kind {about['kind']!r}")
    if about["kind"] not in ("probe", None) and nonce is not None:
        findings.problem("it does not carry the given nonce")
    return {**findings.as_json(), **about}


def _read(source: Path, findings: Findings) -> Record | None:
    try:
        return read_record(source)
    except CheckFailed as error:
        if not source.exists() and last_event(source.parent).get("event") not in ("end", None):
            findings.undecided.append("the run is still going, or was killed; it gets its record when it next stops")
        else:
            findings.problem(str(error))
    return None


def _check_probes(run: Record, findings: Findings) -> None:
    for folder in layout.probe_folders(run.path.parent):
        name = f"{layout.PROBES}/{folder.name}"
        if f"{name}/{RECORD}" not in run.files:
            continue
        found = verify(folder)
        if found["verdict"] != "pass" or found["kind"] != "probe":
            findings.problem(f"{name}: {[*found['problems'], *found['undecided'], 'it is no probe'][0]}")
        else:
            findings.checked.append(f"the figures of the fabric's probe in {name}, from its raw output")


def _check_files(record: Record, findings: Findings) -> None:
    added = _signed_by_run(record) if record.kind == "checkpoint" else []
    if added:
        findings.not_checked.append(f"what was added after sealing, which its run lists: {one_line(', '.join(added))}")
    problems = record.file_problems(may_be_added=lambda name: name in added)
    for problem in problems:
        findings.problem(problem)
    if not problems:
        findings.checked.append(f"the signature, and all {len(record.files)} files")
    names = [str(name) for name in record.predicate["unsealed"] if name not in (".lock", GPG_SIGNATURE)]
    if present := sorted(name for name in names if os.path.lexists(record.path.parent / name)):
        findings.not_checked.append(f"what is outside the seal: {one_line(', '.join(present))}")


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


def _verify_flat(path: Path, key: StrPath | None, nonce: str | None, findings: Findings) -> dict[str, Any]:
    from vouchrl.verify.probes import check_flat, probe_facts, read_flat

    stored = read_flat(path)
    carried = stored["vouchrl"].get("gpg") if isinstance(stored.get("vouchrl"), dict) else None
    check_signer(path, None, carried, key, findings)
    return probe_facts(check_flat(stored, nonce, findings))


def _check_further(
    record: Record,
    findings: Findings,
    replay: int | str | None,
    regrade: bool,
    gym_url: str | None,
    model: str | None,
    reward: Sequence[str],
) -> int:
    """Regrade and replay, as asked. Returns how many steps were replayed."""
    is_whole, replayed = not findings.problems, 0
    if (regrade or replay) and is_whole:
        from vouchrl.train.compat import require_supported

        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        require_supported()
    if regrade and is_whole:
        from vouchrl.verify.regrade import regrade_run

        regrade_run(record.path.parent, findings, gym_url, reward)
    else:
        why = "nothing is loaded from a run that fails" if regrade else "--regrade runs the run's graders again"
        findings.not_checked.append(f"whether the rewards were earned: {why}")
    if replay and is_whole:
        from vouchrl.verify.replay import replay_run

        replayed = replay_run(record, findings, replay if isinstance(replay, int) else None, model)
    else:
        why = "nothing is loaded from a run that fails" if replay else "--replay computes the updates again"
        findings.not_checked.append(f"whether the weights follow from the episodes: {why}")
    own = ("checkpoint-", f"{layout.START}/", f"{layout.ADOPTED}/")
    if any(name.endswith(".safetensors") and not name.startswith(own) for name in record.files):
        findings.not_checked.append("whether a model that the script saved beside the checkpoints is the trained one")
    if record.predicate.get("eval"):
        findings.not_checked.append("the held-out scores: `vouchrl eval` computes them again")
    return replayed
