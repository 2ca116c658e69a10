"""What this install lacks, and whether the fast paths are right on this device. It calls out nowhere."""

import os
from typing import Any

from vouchrl.core.errors import InputError
from vouchrl.core.version import VERSION
from vouchrl.doctor.install import parts
from vouchrl.train.compat import require_supported


def doctor(*, train: bool = False, model: str | None = None) -> dict[str, Any]:
    """With `train`, hold each fast path to stock TRL on random weights in the shape of `model`."""
    if model is not None and not train:
        raise InputError("--model goes with --train")
    result = {"version": VERSION, "parts": parts()}
    if not train:
        return result
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # transformers reads it once, and on a GPU would download kernels
    require_supported()
    from vouchrl.doctor.training import qualify

    return result | qualify(model)
