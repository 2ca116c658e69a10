"""Finding Lean: the one that `vouchrl lean setup` installs, or that of the user's lake project."""

import logging
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vouchrl.core.cache import cache_folder
from vouchrl.core.errors import Fault, InputError, one_line

TESTED = (4, 33)
"""The version that `vouchrl lean setup` installs, and the only one that vouchrl's own tests run on."""
KERNEL_BUGS = {
    (4, 33, 0): "Lean 4.33.0 has kernel soundness bugs that 4.33.1 mends (leanprover/lean4 pulls 14806 to 14808)"
}

PROJECT_VARIABLE = "VOUCHRL_LEAN_PROJECT"

log = logging.getLogger(__name__)


def home() -> Path:
    if named := os.environ.get("VOUCHRL_LEAN_HOME"):
        return Path(named).absolute()
    return cache_folder("lean")


def installed(name: str) -> Path | None:
    """Return the prefix that a package was installed in, or None if its installation has not finished."""
    return home() / name if (home() / name / ".finished").exists() else None


@dataclass(frozen=True)
class Toolchain:
    root: Path
    version: str
    commit: str
    search_path: tuple[Path, ...]
    project: Path | None

    @property
    def warnings(self) -> list[str]:
        numbers = _numbers(self.version)
        bugs = [text for v, text in KERNEL_BUGS.items() if v == numbers]
        return bugs + [f"vouchrl has not been tested with Lean {self.version}"] * (numbers[:2] != TESTED)

    def as_json(self) -> dict[str, Any]:
        project = self.project and self.project.name
        return {"lean": self.version, "commit": self.commit, "project": project, "warnings": self.warnings}


def output_of(command: list[Any], folder: Path | None = None, seconds: float = 600, **variables: str) -> str:
    """Run one of Lean's programs, with its folder first on `PATH`, and return its output."""
    path = f"{Path(command[0]).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    try:
        done = subprocess.run(
            command, cwd=folder, env={**os.environ, "PATH": path, **variables}, timeout=seconds,
            stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace",
        )  # fmt: skip
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Fault(f"cannot run {command[0]}: {one_line(error)}") from error
    if done.returncode:
        errors = [line for line in (done.stdout + done.stderr).splitlines() if "error" in line]
        raise Fault(f"{Path(command[0]).name} failed: {one_line(errors[0] if errors else done.stderr)}")
    return done.stdout.strip()


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def project_folder(project: str | os.PathLike[str] | None) -> Path | None:
    """The project that is given, or named in the environment. One that pins a Lean which no `lake` has is refused."""
    if not (named := project or os.environ.get(PROJECT_VARIABLE)):
        return None
    folder = Path(named).resolve()
    if not any((folder / name).is_file() for name in ("lakefile.lean", "lakefile.toml")):
        raise InputError(f"{named} is not a lake project: it has no lakefile.toml or lakefile.lean")
    if (pin := _pin(folder)) and _numbers(pin)[:2] != TESTED and not shutil.which("lake"):
        raise InputError(
            f"{named} pins Lean {pin}, and there is no lake to run it; install elan, which follows the pin"
        )
    return folder


def _pin(project: Path) -> str | None:
    file = project / "lean-toolchain"
    found = re.search(r"\d+\.\d+\.\d+(-rc\d+)?", file.read_text(errors="replace")) if file.is_file() else None
    return found[0] if found else None


def lake() -> Path | None:
    """Return the user's own `lake`, which elan points at each project's toolchain, or else ours."""
    ours = installed("lean4")
    return Path(found) if (found := shutil.which("lake")) else ours and ours / "bin" / "lake"


def find_toolchain(project: str | os.PathLike[str] | None = None) -> Toolchain:
    if sys.platform != "linux":
        raise InputError("the Lean verifier runs on Linux only")
    folder, search_path = project_folder(project), list[Path]()
    if (root := installed("lean4")) is None and not (folder and lake()):
        raise InputError("Lean is not installed; run: vouchrl lean setup")
    if folder is not None:
        try:
            listed = output_of([lake(), "env"], folder)
        except Fault as fault:
            raise InputError(f"cannot read the project {folder}: {fault}") from fault
        variables = dict(line.partition("=")[::2] for line in listed.splitlines())
        root = Path(variables["LEAN_SYSROOT"])
        search_path = [folder / part for part in variables["LEAN_PATH"].split(os.pathsep) if part]
    assert root is not None
    about = re.search(r"version ([\w.-]+)(?:.*commit (\w+))?", output_of([root / "bin" / "lean", "--version"]))
    if about is None:
        raise InputError(f"{root} does not hold Lean 4")
    if folder and (pin := _pin(folder)) and pin != about[1]:
        raise InputError(f"{folder} pins Lean {pin}, but lake runs {about[1]}; install elan, which follows the pin")
    paths = dict.fromkeys(path.resolve() for path in [*search_path, root / "lib" / "lean"])
    return Toolchain(root.resolve(), about[1], about[2] or "", tuple(paths), folder)
