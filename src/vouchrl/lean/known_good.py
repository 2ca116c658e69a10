"""Known-good proofs that others wrote, and checking with plain `lean` that they compile."""

import hashlib
import os
import random
import re
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vouchrl.ceiling import Case
from vouchrl.core.errors import InputError, nearest, one_line
from vouchrl.core.extras import require_extra
from vouchrl.core.tables import SUFFIXES, Row, read_table
from vouchrl.evidence.canonical import digest
from vouchrl.lean.sandbox import Launcher
from vouchrl.lean.source import THEOREM, blanked, commands, statement_of
from vouchrl.lean.toolchain import Toolchain

PROOF_COLUMNS = ("full_proof", "proof", "formal_proof", "code", "completion")

_OPENS = re.compile(r"(?:@\[\w+\] )?(?:(?:public|noncomputable|meta) )*(section|namespace|mutual)\b ?(\S*)")


def _case(name: str, category: str, whole: str) -> Case:
    return Case(name, "good", category, whole, {"statement": statement_of(whole) or ""})


def _theorems(file: Path) -> Iterator[tuple[str, str]]:
    """Yield each theorem's name, and a Lean file that restates it under a new name within its original scopes."""
    scopes: list[list[str]] = [[]]
    for command in commands(file.read_text(encoding="utf-8")):
        code = blanked(command)
        plain = code.strip()
        if opened := _OPENS.match(plain):
            scopes.append([f"namespace {opened[2]}"] if opened[1] == "namespace" else [])
        elif re.match(r"end\b", plain) and len(scopes) > 1:
            scopes.pop()
        elif theorem := THEOREM.search(code):
            before = [line for scope in scopes for line in scope]
            before += re.findall(r"^(?:open|set_option|attribute|unseal) .* in$", code[: theorem.start()], re.MULTILINE)
            text = f"theorem {theorem['name']}_again{command[theorem.end() : len(code.rstrip())]}"
            yield theorem["name"], "\n".join([*before, text, ""])
        elif re.match(r"(open|variable|universe)\b", plain) and not re.search(r"\bin\s", plain):
            scopes[-1].append(plain)


def harvested(toolchain: Toolchain, count: int) -> list[Case]:
    """Return a fixed sample of the theorems in Lean's library.

    The original theorems remain in scope and could simply be cited, so these cases are unfit for training.
    """
    folder = toolchain.root / "src" / "lean" / "Init" / "Data"
    if not count:
        return []
    if not folder.is_dir():
        raise InputError(f"this Lean has no sources at {folder}; use --harvest 0")
    files = sorted(folder.rglob("*.lean"))
    found = {
        f"{file.relative_to(folder).with_suffix('')}:{name}": text for file in files for name, text in _theorems(file)
    }
    names = list(found)
    random.Random(0).shuffle(names)
    return [_case(name, "harvested", found[name]) for name in names[:count]]


def from_data(
    source: str, part: str, column: str | None, revision: str | None, encoding: str | None = None
) -> tuple[list[Case], dict[str, Any]]:
    """Load whole proofs from the row range `part` of a file or Hub data set. Returns the cases and their provenance."""
    if not (ends := re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", part)) or int(ends[1]) >= int(ends[2]):
        raise InputError(f"--slice takes FIRST:END, such as 0:500, not {one_line(part, 40)!r}")
    first, end = int(ends[1]), int(ends[2])
    if Path(source).is_file() or Path(source).suffix.lower() in SUFFIXES:
        rows = read_table(Path(source), [column] if column else PROOF_COLUMNS, encoding=encoding)[first:end]
        name = Path(source).name
    else:
        (rows, revision), name = _hub_rows(source, first, end, revision), source
    if not rows:
        raise InputError(f"{source} has no rows in the slice {part}")
    column = column or next((name for name in PROOF_COLUMNS if name in rows[0]), PROOF_COLUMNS[0])
    if not all(isinstance(row.get(column), str) for row in rows):
        raise InputError(
            f"{source}: no column {column!r} of text{nearest(column, rows[0]) or '; --proofs-column names it'}"
        )
    cases = [_case(f"{name}:{number}", name, row[column]) for number, row in enumerate(rows, first)]
    sha256 = digest([hashlib.sha256(case.completion.encode(errors="replace")).hexdigest() for case in cases])
    return cases, {"source": name, "revision": revision, "slice": [first, end], "sha256": sha256}


def _hub_rows(name: str, first: int, end: int, revision: str | None) -> tuple[list[Row], str | None]:
    require_extra("train", "datasets")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import datasets
    import huggingface_hub

    try:
        if not Path(name).is_dir():
            revision = huggingface_hub.dataset_info(name, revision=revision).sha
        rows = datasets.load_dataset(name, split="train", revision=revision, streaming=True)
        return list(rows.skip(first).take(end - first)), revision
    except Exception as error:  # the libraries raise many kinds, their own and their HTTP client's
        raise InputError(f"{name} is not a file, and does not load as a data set: {one_line(error, 240)}") from error


def why_not_compiling(launcher: Launcher, code: str, seconds: float, memory_mib: int) -> str | None:
    """Return why `code` does not compile, or None if it does.

    It runs `lean` itself, so that this filter shares no code with the verifier under test.
    """
    lean = [str(launcher.toolchain.root / "bin" / "lean"), "--stdin", "--threads=1", f"--memory={memory_mib + 8192}"]
    prefix = [*launcher.prefix[:1], "--die-with-parent", *launcher.prefix[1:]] if launcher.prefix else []
    with subprocess.Popen(
        [*prefix, *lean],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=launcher.environment,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(code.encode(errors="replace"), seconds)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return f"it takes more than {seconds:g} s"
    if process.returncode:
        return one_line(next((line for line in output.splitlines() if "error" in line), output), 200)
    return "it uses sorry" if uses_sorry(output) else None


def uses_sorry(output: str) -> bool:
    return re.search(r"declaration uses .sorry", output) is not None
