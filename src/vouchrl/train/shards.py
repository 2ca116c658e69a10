"""Gathering the weights that FSDP has saved. The run may be a stranger's, so no pickle of it may name other code."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

_WRAPPERS = re.compile(r"(_checkpoint_wrapped_module|_fsdp_wrapped_module|_orig_mod)\.")
_OF_METADATA = re.compile(
    r"torch\.distributed\.checkpoint\.metadata:(\w+Metadata|Metadata(Index)?|StorageMeta|TensorProperties|_MEM_FORMAT_ENCODING)"
    r"|torch\.distributed\.checkpoint\.filesystem:_StorageInfo|torch\.serialization:_get_layout"
    r"|torch:(Size|bool|b?float\d+\w*|u?int\d+)|pathlib(\._local)?:PosixPath"
)  # fmt: skip


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not _OF_METADATA.fullmatch(f"{module}:{name}"):
            raise ValueError(f"its .metadata names {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):  # type: ignore[misc,name-defined]
    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with (Path(self.path) / ".metadata").open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        if any(Path(place.relative_path).name != place.relative_path for place in metadata.storage_data.values()):
            raise ValueError("its .metadata names a file outside its folder")
        return metadata


def gathered(saved: Path) -> dict[str, Tensor]:
    """The whole tensors in `saved`, a `torch.distributed.checkpoint` folder or a file with a full state."""
    if saved.is_dir():
        entries = (reader := _Reader(saved)).read_metadata().state_dict_metadata
        sized = {name: entry for name, entry in entries.items() if hasattr(entry, "size")}
        state = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in sized.items()}
        try:
            dcp.load(state, storage_reader=reader, no_dist=True)  # type: ignore[attr-defined]
        except CheckpointException as error:  # it is no `Exception`
            raise error.failures[0][0] from None
        state = {name.removeprefix("model."): tensor for name, tensor in state.items()}  # accelerate's own key
    else:
        state = torch.load(saved, map_location="cpu", weights_only=True, mmap=True)
    return {_WRAPPERS.sub("", name): tensor for name, tensor in state.items()}
