"""What the `vouchrl lean` commands do, as functions. Each returns what its command prints with `--json`."""

import dataclasses
import logging
from collections import Counter
from pathlib import Path
from typing import Any

from vouchrl.ceiling.cases import side_of
from vouchrl.core.errors import InputError
from vouchrl.core.tables import read_table
from vouchrl.core.text import StrPath
from vouchrl.evidence.files import new_folder
from vouchrl.evidence.findings import verdict_of
from vouchrl.evidence.record import require_signing
from vouchrl.lean import admission, toolchain
from vouchrl.lean.ceiling import CeilingRun, Options, Protocol, exclusive
from vouchrl.lean.installer import install
from vouchrl.lean.pool import Pair, Verifier
from vouchrl.lean.remote import RayVerifier
from vouchrl.lean.reward import STATEMENT_COLUMNS, statement_in
from vouchrl.report.results import write_result

log = logging.getLogger(__name__)


def _started(project: StrPath | None, options: dict[str, Any]) -> Verifier:
    verifier = Verifier(project, **options)
    for warning in verifier.toolchain.warnings:
        log.warning(warning)
    return verifier


def setup(project: StrPath | None = None, *, sandbox: bool = True, portable: bool = False) -> dict[str, Any]:
    """Install what is missing, and admit the toolchain: build a path for it, and run our cases on that."""
    folder = toolchain.project_folder(project)
    if folder is None or toolchain.lake() is None:
        install("lean4")
    if sandbox:
        install("bubblewrap")
    if folder is not None and not (folder / ".lake" / "build").is_dir():
        toolchain.find_toolchain(folder)
        log.info("building %s with lake", folder)
        toolchain.output_of([toolchain.lake(), "build"], folder, seconds=86_400)
    admission.forget(toolchain.find_toolchain(folder), portable)
    with _started(project, {"sandbox": sandbox, "portable": portable}) as verifier:
        return {"toolchain": verifier.as_json(), "home": str(toolchain.home())}


def check(
    cases: StrPath,
    project: StrPath | None = None,
    *,
    out: StrPath | None = None,
    sign: str | None = None,
    ray: str | None = None,
    encoding: str | None = None,
    statements: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Check each row's `completion` against its `statement`. `options` are those of `Verifier`.

    The check passes if every proof is accepted or, in rows that have an `expect`, gets the expected outcome. With
    `statements`, only those are checked, and it passes if none is bad. If `out` is given, a record is written there.
    """
    rows = read_table(
        Path(cases), ["id", *(() if statements else ("completion", "expect")), *STATEMENT_COLUMNS], encoding=encoding
    )
    pairs, sides = list[Pair](), []
    if statements and not any(map(statement_in, rows)):
        raise InputError(f"{cases}: no row has a statement or a formal_statement, as text")
    for number, row in enumerate(rows, 1):
        statement, expect = statement_in(row), None if statements else row.get("expect")
        if not statements and (statement is None or not isinstance(row.get("completion"), str)):
            raise InputError(f"{cases}, row {number}: it needs a statement and a completion, both text")
        pairs.append((statement or "", None if statements else row["completion"]))
        sides.append("good" if expect in (None, "") else side_of(expect, f"{cases}, row {number}"))
    folder = None if out is None else new_folder(Path(out), Path(out))
    if folder is not None:
        require_signing(sign)
    done = iter(range(1, len(pairs) + 1))

    def progress() -> None:
        if (count := next(done)) % 100 == 0:
            log.info("checked %d of %d", count, len(pairs))

    with _started(project, options) if ray is None else RayVerifier(ray, project, **options) as verifier:
        verdicts = verifier.check_all(pairs, progress)
    names = [f"case-{number}" if row.get("id") in (None, "") else row["id"] for number, row in enumerate(rows, 1)]
    outcomes = Counter(verdict.outcome for verdict in verdicts)
    # A bad statement is the finding when statements are checked, and otherwise it keeps a proof from being checked.
    decided = [verdict.outcome != "error" or (statements and verdict.is_bad_statement) for verdict in verdicts]
    misses = sum(
        d and (v.outcome == "accepted") != (s == "good") for d, v, s in zip(decided, verdicts, sides, strict=True)
    )
    things, fault = ("statements", "are bad") if statements else ("proofs", "are not as expected")
    errors = decided.count(False)
    result = {
        "verdict": verdict_of(failed=misses > 0, undecided=errors > 0),
        "target": str(cases),
        "problems": [f"{misses} of {len(pairs)} {things} {fault}"] * bool(misses),
        "undecided": [f"{errors} of {len(pairs)} {things} could not be checked"] * bool(errors),
        "checked": [", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items()))],
        "toolchain": verifier.as_json(),
        "results": [{"id": name, **dataclasses.asdict(verdict)} for name, verdict in zip(names, verdicts, strict=True)],
    }
    return result if folder is None else write_result(folder, "proofs", result, sign=sign)


def ceiling(
    protocol: Options,
    project: StrPath | None = None,
    *,
    out: StrPath | None = None,
    sign: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Test the verifier on known-good proofs and on cheats. `options` are those of `Verifier`."""
    fixed = Protocol.of(protocol)
    if protocol.registration.is_all_that_is_asked:
        return fixed.standing
    folder = new_folder(None if out is None else Path(out), Path("audits", "lean-ceiling"))
    require_signing(sign)
    with _started(project, options) as verifier, exclusive(protocol, folder, verifier.memory_mib + 1024):
        run = CeilingRun(verifier, fixed, protocol)
        result = run.run()
    return write_result(folder, "ceiling", result, run.trials, sign)
