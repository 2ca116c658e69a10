"""The versions of TRL and transformers that the trainer is tested on, and the check that a newer one has to pass."""

import contextlib
import functools
import json
import logging
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from vouchrl.core.cache import cache_folder
from vouchrl.core.errors import InputError, one_line
from vouchrl.core.extras import require_extra
from vouchrl.evidence.canonical import digest
from vouchrl.evidence.files import write_atomically

SUPPORTED = {"trl": ((1, 17), (1, 20)), "transformers": ((5, 22), (5, 27))}
"""The oldest and the newest minor version that the tests run on."""

# The variables by which torchrun, accelerate, MPI and Slurm tell a process that it is one rank of several.
_OF_A_LAUNCH = re.compile(
    r"ACCELERATE_|FSDP_|LOCAL_|MASTER_|MV2_|OMPI_|PARALLELISM_|PMI_|RANK$|SLURM_|TORCHELASTIC_|WORLD_"
)

log = logging.getLogger(__name__)


def minor(release: str) -> tuple[int, ...]:
    return tuple(int(number) for number in release.split(".")[:2])


def loss_may_differ(other: str, settings: Mapping[str, Any]) -> bool:
    """Whether trl `other` may give another gradient than the installed version does, under these GRPO settings.

    Among the supported versions only the KL term's correction has changed, where it is by sequence or clamped.
    """
    then, now, newest = minor(other), minor(version("trl")), SUPPORTED["trl"][1]
    has_own_ratio = settings["importance_sampling_level"] == "sequence" or settings["delta"] is not None
    is_changed = bool(settings["beta"] and settings["use_bias_correction_kl"] and has_own_ratio)
    return then != now and (now > newest or is_changed)


def why_no_correction(settings: Mapping[str, Any]) -> str | None:
    """Before 1.20, TRL corrects for vLLM in a method that neither a recipe nor a replay calls."""
    is_lacking = (
        settings["use_vllm"] and settings["vllm_importance_sampling_correction"] and minor(version("trl")) < (1, 20)
    )
    return "vllm_importance_sampling_correction needs trl 1.20" if is_lacking else None


def _install_command(package: str) -> str:
    return "pip install '{}=={}.{}.*'".format(package, *SUPPORTED[package][1])


def unsupported() -> tuple[str, str] | None:
    """The first package that is too old, and the command that replaces it."""
    old = (package for package, (oldest, _) in SUPPORTED.items() if minor(version(package)) < oldest)
    return next(((f"{package} {version(package)}", _install_command(package)) for package in old), None)


def require_supported() -> dict[str, Any]:
    """Refuse a version that is too old, or a newer one that fails `vouchrl.selfcheck`.

    For a newer version, returns its default settings as the check resolved them.
    """
    require_extra("train")
    if wrong := unsupported():
        raise InputError(f"{wrong[0]} is not supported, since it is too old; run: {wrong[1]}")
    newer = [package for package, (_, newest) in SUPPORTED.items() if minor(version(package)) > newest]
    if not newer or os.environ.get("VOUCHRL_IN_SELFCHECK"):
        return {}
    names = " and ".join(f"{package} {version(package)}" for package in newer)
    return _checked(names, " && ".join(map(_install_command, newer)))


@functools.cache
def _checked(names: str, fix: str) -> dict[str, Any]:
    """Run the check, unless it has passed on these versions before. It has a process of its own, outside any ranks."""
    key = digest([version(name) for name in (*SUPPORTED, "accelerate", "peft", "torch", "vouchrl")])
    file = cache_folder("checked") / f"{key}.json"
    if not (result := file.read_bytes() if file.is_file() else b""):
        alone = {name: value for name, value in os.environ.items() if not _OF_A_LAUNCH.match(name)}
        alone |= {"VOUCHRL_IN_SELFCHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, "-P", "-m", "vouchrl.selfcheck", "--defaults"]
        done = subprocess.run(command, capture_output=True, env=alone, stdin=subprocess.DEVNULL)
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise InputError(f"{names} is not supported, since a check of it failed ({one_line(cause)}); run: {fix}")
        result = done.stdout.splitlines()[-1]
        with contextlib.suppress(OSError):
            write_atomically(file, result)
    log.warning("%s is newer than this vouchrl was tested on; it has passed a check on a tiny model", names)
    return dict(json.loads(result))
