"""Running Lean in bubblewrap: no network, nothing writable, and no files but the system's and Lean's own."""

import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from vouchrl.core.errors import Fault, one_line
from vouchrl.lean.toolchain import Toolchain, installed

_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/nix/store")


def bubblewraps() -> list[str]:
    """List the `bwrap` programs to try.

    The system's is first, since some systems allow namespaces only to that path.
    """
    ours = installed("bubblewrap")
    return [str(path) for path in (shutil.which("bwrap"), ours and ours / "bin" / "bwrap") if path]


@dataclass(frozen=True)
class Launcher:
    toolchain: Toolchain
    prefix: tuple[str, ...]
    """The arguments that go before a command to run it in the sandbox. It is empty if the sandbox is off."""

    @classmethod
    def of(cls, toolchain: Toolchain, readable: Iterable[Path], sandbox: bool) -> "Launcher":
        """Raises `Fault` if the sandbox is wanted and does not work here."""
        if not sandbox:
            return cls(toolchain, ())
        options = ["--unshare-all", "--as-pid-1", "--cap-drop", "ALL", "--proc", "/proc"]
        for path in map(str, [*_SYSTEM, toolchain.root, *toolchain.search_path, *readable]):
            options += ["--ro-bind-try", path, path]
        for device in ("/dev/null", "/dev/urandom"):
            options += ["--dev-bind", device, device]
        options += ["--remount-ro", "/", "--chdir", "/", "--"]
        cause = "bubblewrap is not installed (vouchrl lean setup installs it)"
        for program in bubblewraps():
            try:
                done = subprocess.run([program, *options, "/bin/sh", "-c", ""], capture_output=True, timeout=60)
            except (OSError, subprocess.TimeoutExpired) as error:
                cause = one_line(error)
                continue
            if not done.returncode:
                return cls(toolchain, (program, *options))
            cause = one_line(done.stderr.decode(errors="replace"))
        raise Fault(f"the sandbox is unavailable: {cause}; --no-sandbox (VOUCHRL_LEAN_NO_SANDBOX=1) goes on without it")

    @property
    def environment(self) -> dict[str, str]:
        """The only environment variables that Lean gets, so that no secret reaches a candidate proof."""
        variables = {"LEAN_PATH": ":".join(map(str, self.toolchain.search_path)), "LEAN_NUM_THREADS": "1"}
        # conda-forge builds Lean on the system's malloc, where it spends a quarter of its time.
        allocator = self.toolchain.root / "lib" / "libjemalloc.so.2"
        return variables | ({"LD_PRELOAD": str(allocator)} if allocator.exists() else {})
