"""The loss's log-probabilities at the wanted tokens alone: over a prefix tree, or by TRL's pass over fewer rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vouchrl.train.loss.packed import packed_logps
from vouchrl.train.models import bare

_Rows = tuple[Tensor, Tensor, Tensor, Tensor | None]
"""Tokens, their attention mask, the wanted completion tokens and their sampling masks."""


def fast_logps(
    trainer: Any, plain: Callable[..., Any], model: Any, rows: _Rows, batch_size: int | None, with_entropy: bool
) -> tuple[Tensor, Tensor | None]:
    """`plain` is TRL's own method. Either way `model` is called even if nothing is wanted, since other ranks wait."""
    ids, mask, wanted, supports = rows
    if not trainer.fast_paths.packed_loss.enabled:
        kept = wanted.any(1)
        kept[0] |= ~kept.any()
        given = (model, ids[kept], mask[kept], wanted.shape[1], batch_size, with_entropy)
        logps, entropies, _ = plain(*given, sampling_mask=None if supports is None else supports[kept])

        def spread(values: Tensor) -> Tensor:
            return values.new_zeros(wanted.shape).masked_scatter(kept[:, None].to(values.device), values)

        return spread(logps), None if entropies is None else spread(entropies)
    backbone, size = bare(trainer.accelerator.unwrap_model(model)).base_model, batch_size or len(ids)
    with trainer.accelerator.autocast():
        chunks = zip(*(part.split(size) for part in rows if part is not None), strict=True)
        parts = [packed_logps(model, backbone, *chunk) for chunk in chunks]
    entropies = torch.cat([part[1] for part in parts if part[1] is not None]) if with_entropy else None
    return torch.cat([part[0] for part in parts]), entropies
