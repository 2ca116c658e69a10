"""The kinds of device on which the fast paths are known to be right."""

import contextlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from vouchrl.core.cache import cache_folder
from vouchrl.evidence.canonical import digest
from vouchrl.evidence.files import write_atomically
from vouchrl.train.rounding import coarsest_format
from vouchrl.train.trl.internals import attention_name


def device_name(device: torch.device) -> str:
    named = getattr(getattr(torch, device.type, None), "get_device_name", None)
    return str(named(device)) if named else device.type


def mark_of(model: Any, args: Any, path: str) -> Path:
    """The file that says so. Other versions, precisions, families and attention functions use other kernels."""
    config = model.config.get_text_config()
    stack = [device_name(args.device), *map(version, ("torch", "transformers", "trl", "vouchrl"))]
    kernels = [coarsest_format(model), args.bf16, args.fp16, config.model_type, attention_name(config)]
    return cache_folder("qualified") / f"{path}-{digest([stack, kernels])}"


def is_qualified(model: Any, args: Any, path: str) -> bool:
    """The tests qualify the CPU, and `vouchrl doctor --train` any other device."""
    return args.device.type == "cpu" or mark_of(model, args, path).exists()


def set_qualified(mark: Path, agrees: bool) -> None:
    with contextlib.suppress(OSError):
        if agrees:
            write_atomically(mark, b"")
        else:
            mark.unlink()
