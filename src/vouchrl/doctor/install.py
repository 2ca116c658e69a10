"""What this install can do, what it lacks, and the command that adds it. It changes nothing."""

import os
import shutil
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from vouchrl.core.errors import VouchError
from vouchrl.core.extras import EXTRAS, absent, install_command
from vouchrl.evidence import keys
from vouchrl.lean.sandbox import Launcher
from vouchrl.lean.toolchain import find_toolchain
from vouchrl.train.compat import SUPPORTED, unsupported

Part = dict[str, Any]

_USES = {
    "train": "train, demo, eval, native, probe --torch, verify --replay and --regrade",
    "serve": "serve, demo, and recipes that name a shipped environment",
    "lean": "lean setup",
    "triage": "the TF-IDF baseline and the adversary",
    "ray": "graders on Ray",
    "vllm": "sampling with vLLM",
    "qlora": "training and replaying on 4-bit weights",
}


def _part(name: str, used_for: str, *, found: str | None = None, lacks: str = "", fix: str = "") -> Part:
    return {
        "name": name,
        "present": bool(found),
        "detail": found or lacks,
        "used_for": used_for,
        "fix": None if found else fix,
    }


def _extras() -> Iterator[Part]:
    for extra, modules in EXTRAS.items():
        name = f"the {extra} extra"
        if missing := absent(*modules):
            yield _part(name, _USES[extra], lacks=f"no {', '.join(missing)}", fix=install_command(extra))
        elif extra == "train" and (wrong := unsupported()):
            yield _part(name, _USES[extra], lacks=f"{wrong[0]} is not supported", fix=wrong[1])
        else:
            versions = [
                f"{package} {metadata.version(package)}" for package in ("torch", *SUPPORTED) if extra == "train"
            ]
            yield _part(name, _USES[extra], found=", ".join(versions) or "installed")


def _programs() -> Iterator[Part]:
    for name, program, used_for, fix in [
        ("a C compiler", (os.environ.get("CC", "").split() or ["cc"])[0], "native", "apt-get install gcc libc6-dev"),
        ("gpg", "gpg", "--sign", "apt-get install gnupg"),
        ("nccl-tests", "all_reduce_perf", "probe, without --binary or --torch", "build github.com/NVIDIA/nccl-tests"),
    ]:
        yield _part(name, used_for, found=shutil.which(program), lacks=f"no {program} on the path", fix=fix)


def _lean() -> Part:
    used_for = "lean check, lean ceiling and the proofs environment"
    try:
        toolchain = find_toolchain()
        Launcher.of(toolchain, [], sandbox=True)
    except VouchError as error:
        return _part("Lean", used_for, lacks=str(error).partition("; run: ")[0], fix="vouchrl lean setup")
    return _part("Lean", used_for, found=f"{toolchain.version}, with its sandbox")


def _key() -> Part:
    name, used_for = "the signing key", "every record"
    if not keys.key_path().exists():
        return _part(name, used_for, lacks="it is made on first use", fix="vouchrl key")
    try:
        return _part(name, used_for, found=keys.key_id(keys.signing_key().public_key())[:16])
    except VouchError as error:
        return _part(name, used_for, lacks=str(error), fix="mend that file, or name another in VOUCHRL_KEY")


def parts() -> list[Part]:
    return [*_extras(), _lean(), *_programs(), _key()]
