"""Digests of a model's weights and files."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor, nn

from vouchrl.evidence.files import file_digest
from vouchrl.train.models import local_shard

_MODEL_SUFFIXES = {".bin", ".jinja", ".json", ".model", ".py", ".safetensors", ".txt"}


def tensors_digest(tensors: Iterable[tuple[str, Tensor]]) -> str:
    """A digest of names, types, shapes and bytes."""
    hasher = hashlib.sha256()
    for name, tensor in sorted(tensors, key=lambda pair: pair[0]):
        hasher.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        if not tensor.is_meta:
            hasher.update(local_shard(tensor).detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def trained_digest(model: nn.Module) -> str:
    return tensors_digest(pair for pair in model.named_parameters() if pair[1].requires_grad)


def frozen_weights(model: nn.Module) -> list[tuple[str, Tensor]]:
    """The weights that an adapter's checkpoints leave out. TRL's `ref` adapter is not among those."""
    return [(name, one) for name, one in model.named_parameters() if not one.requires_grad and ".ref." not in name]


def frozen_digest(model: nn.Module) -> str:
    return tensors_digest(frozen_weights(model))


def model_files(source: str, revision: str | None = None) -> dict[str, str]:
    """The digests of a model's files in its folder or the Hub's cache."""
    folder = Path(source)
    if not source or not folder.is_dir():
        try:
            cached = try_to_load_from_cache(source, "config.json", revision=revision)
        except ValueError:
            cached = None
        if not isinstance(cached, str):
            return {}
        folder = Path(cached).parent
    return {p.name: file_digest(p) for p in sorted(folder.iterdir()) if p.is_file() and p.suffix in _MODEL_SUFFIXES}
