"""Installing Lean and bubblewrap, and building the worker. Each is done once."""

import asyncio
import logging
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vouchrl.core.errors import Fault, InputError, described
from vouchrl.core.extras import require_extra
from vouchrl.evidence.canonical import digest
from vouchrl.evidence.files import file_digest, waiting_for_lock
from vouchrl.lean.toolchain import Toolchain, home, installed, output_of

PACKAGES = {"lean4": ["lean4 4.33.*", "libjemalloc"], "bubblewrap": ["bubblewrap"]}

_SOURCES = Path(__file__).with_name("worker")
# Each module comes after those that it imports.
_SHARED = (
    "Job",
    "Declarations",
    "Codec",
    "Gate",
    "Metacode",
    "Native",
    "Elaborate",
    "Compare",
    "Answers",
    "Audit",
    "Judge",
)
_FAST = ("Compiler", "Steps", "Fork", "Main")
_LEAN_GIB = 5

log = logging.getLogger(__name__)


def install(name: str) -> None:
    """Install a package from conda-forge into a prefix of its own, unless it is already there."""
    if installed(name):
        return
    require_extra("lean")
    import rattler

    async def fetch() -> None:
        gateway = rattler.Gateway(cache_dir=cache / "index")
        records = await rattler.solve(
            ["conda-forge"], PACKAGES[name], gateway, virtual_packages=rattler.VirtualPackage.detect()
        )
        log.info("installing %s: %d MB to download", name, sum(record.size or 0 for record in records) // 10**6)
        await rattler.install(
            records, home() / name, cache, execute_link_scripts=False, show_progress=sys.stderr.isatty()
        )

    cache = home() / "downloads"
    with waiting_for_lock(home() / "setup.lock"):
        if installed(name):
            return
        if name == "lean4" and shutil.disk_usage(home()).free < _LEAN_GIB * 2**30:
            raise InputError(f"Lean needs {_LEAN_GIB} GiB free in {home()}; VOUCHRL_LEAN_HOME can name another folder")
        try:
            asyncio.run(fetch())
        except Exception as error:  # rattler raises a different exception type at each stage
            raise Fault(f"cannot install {name} from conda-forge: {described(error)}") from error
        (home() / name / ".finished").touch()
        shutil.rmtree(cache, ignore_errors=True)


def sources_sha256() -> str:
    return digest({path.name: file_digest(path) for path in _SOURCES.iterdir() if path.suffix in (".lean", ".c")})


def build_folder(toolchain: Toolchain) -> Path:
    """Where both paths are built for this toolchain and these sources."""
    key = digest([str(toolchain.root), toolchain.version, toolchain.commit, sources_sha256()])
    (folder := home() / "workers" / key[:16]).mkdir(parents=True, exist_ok=True)
    return folder


def built(toolchain: Toolchain, path: str) -> Path:
    """The folder with the programs of `path`, built if they have not been. Raises `Fault` if they do not build."""
    if (folder := build_folder(toolchain) / path).is_dir():
        return folder
    with waiting_for_lock(home() / "setup.lock"):
        if not folder.is_dir():
            log.info("building the %s path with Lean %s, which takes about a minute", path, toolchain.version)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (made := Path(scratch, path)).mkdir()
                (_build_worker if path == "fast" else _build_portable)(toolchain.root, made)
                made.replace(folder)
    return folder


def _compile(root: Path, module: str, folder: Path, *outputs: str | Path) -> None:
    command = [root / "bin" / "lean", "-o", folder / f"{module}.olean", *outputs, f"{module}.lean"]
    output_of(command, _SOURCES, LEAN_PATH=str(folder))


def _build_portable(root: Path, folder: Path) -> None:
    for module in (*_SHARED, "Portable"):
        _compile(root, module, folder)
    shutil.copy(_SOURCES / "Run.lean", folder)


def _build_worker(root: Path, folder: Path) -> None:
    leanc, libraries = root / "bin" / "leanc", root / "lib" / "lean"
    # The compiler within Lean's own releases has no system headers.
    compiler = shutil.which("cc", path=f"{root / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}")
    if compiler is None:
        raise Fault("there is no C compiler (cc)")
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(output_of, [compiler, "-O2", "-I", root / "include", "-c", _SOURCES / "confine.c"], folder)]
        for module in (*_SHARED, *_FAST):
            _compile(root, module, folder, "-c", folder / f"{module}.c")
            jobs.append(pool.submit(output_of, [leanc, "-O2", "-c", f"{module}.c"], folder))
        for job in jobs:
            job.result()
    objects = [f"{name}.o" for name in (*_SHARED, *_FAST, "confine")]
    output_of([leanc, "-o", "worker", *objects, "-lleanshared", f"-Wl,-rpath,{libraries}"], folder)
    for part in folder.glob("*.*"):
        part.unlink()
