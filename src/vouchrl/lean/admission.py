"""Choosing a toolchain's path: the fast worker if it builds and passes our cases, or else the portable path."""

import logging
from collections.abc import Callable
from pathlib import Path

from vouchrl.ceiling import Case, read_cases
from vouchrl.core.errors import Fault, InputError, one_line
from vouchrl.evidence.files import file_digest, write_atomically
from vouchrl.lean.installer import build_folder, built
from vouchrl.lean.toolchain import Toolchain
from vouchrl.lean.verdict import Verdict

CASES = Path(__file__).with_name("admission.jsonl")
"""They import nothing that Lean 4.9 lacks. A cheat has to be refused for its `reason`, and not by accident."""

Checker = Callable[[str, list[Case]], list[Verdict]]
"""Gives the verdicts of a path on cases."""

log = logging.getLogger(__name__)


def _outcome_file(toolchain: Toolchain, path: str) -> Path:
    """It is empty if the path is admitted, and otherwise says why not."""
    return build_folder(toolchain) / f"{path}-{file_digest(CASES)[:16]}.admission"


def _paths(portable: bool) -> list[str]:
    return ["portable"] if portable else ["fast", "portable"]


def forget(toolchain: Toolchain, portable: bool) -> None:
    """Have the cases run again on the path that is in use, and on any better one."""
    for path in _paths(portable):
        file = _outcome_file(toolchain, path)
        is_in_use = file.exists() and not file.read_bytes()
        file.unlink(missing_ok=True)
        if is_in_use:
            return


def _fault_of(toolchain: Toolchain, path: str, check: Checker) -> str:
    try:
        built(toolchain, path)
    except Fault as fault:
        return f"does not build: {fault}"
    cases = read_cases(CASES)
    log.info("trying the %s path on %d cases", path, len(cases))
    for case, verdict in zip(cases, check(path, cases), strict=True):
        if verdict.reasons != ([] if case.side == "good" else [case.columns["reason"]]):
            expected = "accepted" if case.side == "good" else f"refused for {case.columns['reason']}"
            found = ": ".join(filter(None, [verdict.outcome, one_line(verdict.explanation, 160)]))
            return f"fails the case {case.id}, which should be {expected} and is {found}"
    return ""


def admitted_path(toolchain: Toolchain, portable: bool, check: Checker) -> str:
    """The best path that is admitted, "fast" or "portable". The cases are run once, and their outcome is kept."""
    faults = list[str]()
    for path in _paths(portable):
        if not (file := _outcome_file(toolchain, path)).exists():
            write_atomically(file, _fault_of(toolchain, path, check).encode())
        if not (fault := file.read_text(encoding="utf-8")):
            built(toolchain, path)
            for earlier in faults:
                log.warning("using the slower portable path, since %s; `vouchrl lean setup` tries again", earlier)
            return path
        faults.append(f"the {path} path {fault}")
    raise InputError(f"Lean {toolchain.version} is not admitted: {'; '.join(faults)}; `vouchrl lean setup` tries again")
