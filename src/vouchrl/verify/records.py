"""The checks that every record gets, and the further ones of a run."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from vouchrl.core.errors import CheckFailed, Fault, InputError, one_line
from vouchrl.core.text import StrPath, check_size, read_text
from vouchrl.evidence import gpg
from vouchrl.evidence.findings import Findings
from vouchrl.evidence.keys import key_id, parse_public
from vouchrl.evidence.record import GPG_SIGNATURE, RECORD, RESULT, Record, read_record
from vouchrl.runs import layout
from vouchrl.runs.events import last_event
from vouchrl.runs.integrity import check_run
from vouchrl.train.compat import require_supported
from vouchrl.verify.results import check_result

_KEY_LIMIT = 2**20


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
) -> dict[str, Any]:
    """Check the record at `path`, and say what was checked and what was not.

    Only `regrade` executes code from the run. `gym_url`, `model` and `reward` say where its server, base model and
    graders are, if the run cannot.
    """
    if replay is not None and replay != "all" and (not isinstance(replay, int) or replay < 1):
        raise InputError(f"--replay takes a number of steps or 'all', not {replay!r}")
    if (reward or gym_url) and not regrade:
        raise InputError("--reward and --gym-url go with --regrade")
    findings, source, replayed, record = Findings(), record_path(path), 0, None
    try:
        record = read_record(source)
    except CheckFailed as error:
        if not source.exists() and last_event(source.parent).get("event") not in ("end", None):
            findings.undecided.append("the run is still going, or was killed; it gets its record when it next stops")
        else:
            findings.problem(str(error))
    if record is not None:
        _check_signer(record, key, findings)
        _check_files(record, findings)
        if record.kind != "run" and (replay or regrade):
            findings.undecided.append(f"only a run can be replayed or regraded, and this is of kind {record.kind!r}")
        elif RESULT in record.files and record.kind != "run" and not findings.problems:
            check_result(record, findings)
        elif record.kind == "run":
            check_run(record, findings)
            replayed = _check_further(record, findings, replay, regrade, gym_url, model, reward)
    about = {"kind": record and record.kind, "signer": record and key_id(record.key), "replayed_steps": replayed}
    return {**findings.as_json(), **about, "path": str(source.parent), "record_sha256": record and record.sha256}


def _check_files(record: Record, findings: Findings) -> None:
    problems = record.file_problems()
    for problem in problems:
        findings.problem(problem)
    if not problems:
        findings.checked.append(f"the signature, and all {len(record.files)} files")
    names = [str(name) for name in record.predicate["unsealed"] if name not in (".lock", GPG_SIGNATURE)]
    if present := sorted({path.name for path in record.path.parent.iterdir()} & set(names)):
        findings.not_checked.append(f"what is outside the seal: {one_line(', '.join(present))}")


def _check_signer(record: Record, key: StrPath | None, findings: Findings) -> None:
    carried, signature = record.predicate["signer"].get("gpg"), record.path.with_name(GPG_SIGNATURE)
    try:
        if carried and (fingerprint := gpg.signer(record.path, signature, str(carried).encode())):
            findings.checked.append(f"the gpg signature, by {fingerprint}")
        elif carried:
            findings.problem(f"{GPG_SIGNATURE} is missing or does not fit")
    except Fault as fault:
        findings.not_checked.append(f"the gpg signature: {fault}")
    if key is None:
        findings.not_checked.append(f"the signer is unknown: key {key_id(record.key)[:16]} signed; --key checks whose")
    elif _signed_by(record, os.fspath(key), signature):
        findings.checked.append("the signer holds the given key")
    else:
        findings.problem("the record was not signed by the given key")


def _signed_by(record: Record, key: str, signature: Path) -> bool:
    if (public := parse_public(key)) is None:
        check_size(Path(key), _KEY_LIMIT)
        data, text = Path(key).read_bytes(), ""
        with contextlib.suppress(InputError):  # gpg's own export is binary
            text = read_text(Path(key), _KEY_LIMIT)
        if "BEGIN PGP PUBLIC KEY" in text or data[:1] in (b"\x98", b"\x99", b"\xc6"):
            return gpg.signer(record.path, signature, text.encode() if "BEGIN PGP" in text else data) is not None
        if (public := parse_public(text)) is None:
            raise InputError(f"{key} is not a public key; `vouchrl key` prints one, and so does `gpg --export --armor`")
    return public == record.key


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
    if any(name.endswith(".safetensors") and not name.startswith(("checkpoint-", "start/")) for name in record.files):
        findings.not_checked.append("whether a model that the script saved beside the checkpoints is the trained one")
    if record.predicate.get("eval"):
        findings.not_checked.append("the held-out scores: `vouchrl eval` computes them again")
    return replayed
