"""The digest of the weights in safetensors files, as `train.digests.tensors_digest` gives it, without torch."""

import hashlib
import json
import mmap
import re
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}


def stored_digest(folder: Path, not_trained: Collection[str]) -> str:
    """It differs from the loaded model's where a loader renames tensors, or where the files hold buffers too."""
    index, tensors, hasher = folder / "model.safetensors.index.json", {}, hashlib.sha256()
    is_adapter = (folder / "adapter_config.json").is_file()
    names = {"adapter_model.safetensors" if is_adapter else "model.safetensors"}
    if not is_adapter and not (folder / "model.safetensors").exists():
        names = {Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()}
    with ExitStack() as stack:
        for name in names:
            file = stack.enter_context((folder / name).open("rb"))
            data = stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            first = 8 + int.from_bytes(data[:8], "little")
            for key, entry in json.loads(data[8:first]).items():
                if key != "__metadata__" and key not in not_trained:
                    # PEFT leaves the adapter's name out of the names that it saves.
                    tensors[re.sub(r"\.weight$", ".default.weight", key) if is_adapter else key] = entry, data, first
        for key, (entry, data, first) in sorted(tensors.items()):
            hasher.update(f"{key} torch.{_TYPES.get(entry['dtype'])} {entry['shape']}\n".encode())
            hasher.update(data[first + entry["data_offsets"][0] : first + entry["data_offsets"][1]])
    return hasher.hexdigest()
