"""The servers that we ship, by name, and starting one beside a run."""

import importlib
import json
import os
import select
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vouchrl.core.errors import Fault, InputError, nearest, one_line
from vouchrl.gym.serving import prepare_sdk, serve

OPTIONS = {
    "tasks": (),
    "proofs": (),
    "patch": (),
    "triage": ("pack", "repository", "adversary"),
    "adversary": ("pack", "repository"),
}
"""Each server's name, with the options that its module's `create_app` takes."""

_START_SECONDS = 300.0  # the Lean worker may have to be built first

# Load only this package into the other interpreter. Putting its parent folder on the path would expose our whole
# site-packages.
_BOOTSTRAP = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("vouchrl", sys.argv[1])
sys.modules["vouchrl"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["vouchrl"])
from vouchrl.envs.shipped import serve_for_parent
serve_for_parent(*sys.argv[2:])
"""


def check_name(name: str, options: Mapping[str, str] | None = None) -> None:
    if name not in OPTIONS:
        raise InputError(f"no environment is called {name!r} (there are: {', '.join(OPTIONS)}){nearest(name, OPTIONS)}")
    if stray := [key for key in options or {} if key not in OPTIONS[name]]:
        raise InputError(f"the {name} environment takes no {stray[0]}")


def create_app(name: str, options: Mapping[str, str] | None = None) -> Any:
    check_name(name, options)
    prepare_sdk()
    return importlib.import_module(f"vouchrl.envs.{name}").create_app(**options or {})


def serve_for_parent(name: str, options: str) -> None:
    """Serve on a free loopback port, print the URL, and exit when standard input closes, as it does if the run dies."""

    def watch_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=watch_parent, daemon=True).start()
    announce = os.dup(1)
    os.dup2(2, 1)

    def listening(url: str) -> None:
        os.write(announce, f"{url}\n".encode())

    serve(create_app(name, json.loads(options)), "127.0.0.1", 0, listening)


@contextmanager
def started(name: str, python: str | None = None, options: Mapping[str, str] | None = None) -> Iterator[str]:
    """Start the server `name` under the interpreter `python`, yield its URL, and kill it when the block ends."""
    check_name(name, options)
    package = Path(__file__).parent.parent / "__init__.py"
    command = [python or sys.executable, "-P", "-c", _BOOTSTRAP, str(package), name, json.dumps(options or {})]
    with tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, start_new_session=True
            )
        except OSError as error:
            raise InputError(f"env.python: cannot run {command[0]}: {error.strerror}") from error
        with process:
            assert process.stdout is not None
            try:
                if not select.select([process.stdout], [], [], _START_SECONDS)[0]:
                    raise Fault(f"the {name} server did not start within {_START_SECONDS:g} s")
                if not (url := process.stdout.readline().decode(errors="replace").strip()).startswith("http://"):
                    process.kill()
                    process.wait()
                    errors.seek(0)
                    last = errors.read().decode(errors="replace").strip().rpartition("\n")[2] or "it printed no URL"
                    cause = one_line(last.partition(": ")[2] if last.startswith("vouchrl.core.errors.") else last)
                    raise InputError(f"the {name} server cannot run under {command[0]}: {cause}")
                yield url
            finally:
                process.kill()
