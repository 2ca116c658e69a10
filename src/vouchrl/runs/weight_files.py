"""The digest of the weights in safetensors files, as `train.digests.tensors_digest` gives it, without torch."""

import functools
import hashlib
import json
import mmap
import re
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path

_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}

_Stored = tuple[str, Callable[[], bytes]]
"""A tensor's type and shape, and a function that reads its bytes."""


def stored_digest(folder: Path, start: Path, not_trained: Collection[str]) -> str:
    """It differs from the loaded model's where a loader renames tensors, or where the files hold buffers too.

    An adapter's file may hold frozen embeddings. They are left out if they are as in the run's `start`.
    """
    is_adapter, hasher = (folder / "adapter_config.json").is_file(), hashlib.sha256()
    with ExitStack() as stack:
        tensors = {name: one for name, one in _tensors(folder, is_adapter, stack).items() if name not in not_trained}
        if is_adapter:
            first = _tensors(start, is_adapter, stack)
            frozen = [
                n for n, (_, read) in tensors.items() if ".lora_" not in n and n in first and first[n][1]() == read()
            ]
            # PEFT leaves the adapter's name out of the names that it saves.
            tensors = {re.sub(r"\.weight$", ".default.weight", n): one for n, one in tensors.items() if n not in frozen}
        for name in sorted(tensors):
            hasher.update(f"{name} {tensors[name][0]}\n".encode())
            hasher.update(tensors[name][1]())
    return hasher.hexdigest()


def _tensors(folder: Path, is_adapter: bool, stack: ExitStack) -> dict[str, _Stored]:
    files, found = {"adapter_model.safetensors" if is_adapter else "model.safetensors"}, {}
    if not is_adapter and not (folder / "model.safetensors").exists():
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        files = {Path(name).name for name in index["weight_map"].values()}
    for name in files:
        file = stack.enter_context((folder / name).open("rb"))
        data = stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        first = 8 + int.from_bytes(data[:8], "little")
        for key, entry in json.loads(data[8:first]).items():
            if key != "__metadata__":
                part = slice(*(first + offset for offset in entry["data_offsets"]))
                found[key] = (
                    f"torch.{_TYPES.get(entry['dtype'])} {entry['shape']}",
                    functools.partial(data.__getitem__, part),
                )
    return dict(found)
