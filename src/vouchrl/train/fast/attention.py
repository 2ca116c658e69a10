"""Attention over a prefix tree, plugged into a model through transformers' attention interface.

A forward pass that is given `vouchrl_attention=` uses that object in every layer. Any other forward pass of the same
model is left as it was.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from vouchrl.train.fast.tree import Block, Indices, Tree
from vouchrl.train.trl import internals

_NAME = "vouchrl_attention"

# A block's span, and the length from which a branch stays whole. The CPU's kernel computes all masked pairs within 512
# keys and costs little to call, so it gets small blocks. An accelerator is the other way round.
_CPU_BLOCKS = (128, 640)
_ACCELERATOR_BLOCKS = (1024, 0)


@dataclass(frozen=True)
class Layer:
    """What one attention layer asks for."""

    index: int
    scale: float | None
    window: int | None
    softcap: float | None
    dropout: float


class Attention(Protocol):
    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Map three [1, heads, tokens, width] tensors to [1, tokens, heads, width]."""


def install(model: nn.Module) -> None:
    """Let `model`'s attention layers take an `Attention`."""
    AttentionInterface.register(_NAME, _dispatch)
    for module in model.modules():
        if type(module).__name__.endswith("Attention") and not hasattr(module, "vouchrl_configs"):
            vars(module)["vouchrl_configs"] = (module.config, internals.with_attention(module.config, _NAME))
            module.register_forward_pre_hook(_choose_config, with_kwargs=True)


def _choose_config(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    # A layer reads the implementation's name from its config. The choice is made per call, and not around the forward
    # pass, because gradient checkpointing calls the layer again during the backward pass.
    state = vars(module)
    state["config"] = state["vouchrl_configs"][_NAME in kwargs]


def _dispatch(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **kwargs: Any) -> tuple[Tensor, None]:
    layer = Layer(
        index=module.layer_idx,
        scale=kwargs.get("scaling"),
        window=kwargs.get("sliding_window"),
        softcap=kwargs.get("softcap"),
        dropout=kwargs.get("dropout", 0.0),
    )
    # Under autocast the rotary embedding can leave queries and keys wider than values.
    return kwargs[_NAME](layer, query.to(value.dtype), key.to(value.dtype), value), None


def model_inputs(tokens: Any, positions: Any, attention: Attention, device: torch.device) -> dict[str, Any]:
    """The keywords for a forward pass over one row of tokens under `attention`."""
    return {
        "input_ids": torch.as_tensor(tokens, device=device)[None],
        "position_ids": torch.as_tensor(positions, device=device)[None],
        # transformers takes any four-dimensional mask as ready, and so builds no [tokens, tokens] mask of its own.
        "attention_mask": torch.zeros(1, 1, 1, 1, device=device),
        "use_cache": False,
        _NAME: attention,
    }


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask in the form that kernels use, so that they do not each convert and keep a copy."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def attend(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool = False
) -> Tensor:
    """Attention over [batch, heads, tokens, width] tensors, with an additive mask or else a causal one or none."""
    repeats = query.shape[1] // key.shape[1]
    # Only the CPU's fused kernel takes grouped heads together with a mask, and no fused kernel takes a soft cap.
    if repeats > 1 and (layer.softcap is not None or (mask is not None and query.device.type != "cpu")):
        key, value, repeats = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1), 1
    if layer.softcap is None:
        return F.scaled_dot_product_attention(
            query, key, value, mask, layer.dropout, causal, scale=layer.scale, enable_gqa=repeats > 1
        )
    scores = query @ key.mT * ((layer.scale or query.shape[-1] ** -0.5) / layer.softcap)
    scores = scores.tanh() * layer.softcap
    weights = (scores if mask is None else scores + mask).softmax(-1, dtype=torch.float32)
    return F.dropout(weights.to(value.dtype), layer.dropout) @ value


class TreeAttention:
    """Each of `queries` attends to itself and its ancestors. Keys and values cover every node of the tree."""

    def __init__(self, tree: Tree, queries: Indices, device: torch.device) -> None:
        self.tree = tree
        span, self._whole_from = _CPU_BLOCKS if device.type == "cpu" else _ACCELERATOR_BLOCKS
        self._blocks = list(tree.blocks(queries, span, self._whole_from))
        self._query_counts = [len(block.queries) for block in self._blocks]
        self._key_counts = [len(block.keys) for block in self._blocks]
        self._keys = torch.from_numpy(np.concatenate([block.keys for block in self._blocks]))
        self._masks: dict[tuple[int, int | None, torch.device], Tensor] = {}

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._keys = self._keys.to(key.device)
        # Tokens are the outer axis in memory, so gathering and splitting along it moves whole rows.
        keys, values = (x[0].transpose(0, 1).index_select(0, self._keys).split(self._key_counts) for x in (key, value))
        blocks = zip(query[0].transpose(0, 1).split(self._query_counts), keys, values, strict=True)
        parts = ([x.transpose(0, 1)[None] for x in block] for block in blocks)
        outputs = [self._attend_block(number, layer, *part).transpose(1, 2) for number, part in enumerate(parts)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def _attend_block(self, number: int, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        block = self._blocks[number]
        window = layer.window if layer.window is not None and layer.window < len(block.keys) else None
        ancestors = len(block.keys) - len(block.queries)
        if block.is_chain and window is None and layer.softcap is None and ancestors <= self._most_padding(block):
            # Blank queries in the ancestors' places make this the causal kernel's square case, which needs no mask.
            padded = F.pad(query, (0, 0, ancestors, 0)) if ancestors else query
            return attend(layer, padded, key, value, None, causal=True)[:, :, ancestors:]
        return attend(layer, query, key, value, self._mask(number, block, window, query))

    def _most_padding(self, block: Block) -> int:
        """Padding costs work and saves a mask, which pays only for a branch that is long enough to stay whole."""
        return len(block.queries) if len(block.keys) >= self._whole_from else 0

    def _mask(self, number: int, block: Block, window: int | None, like: Tensor) -> Tensor:
        name = (number, window, like.device)
        if name not in self._masks:
            visible = torch.from_numpy(self.tree.visible(block, window)).to(like.device)
            self._masks[name] = additive(visible, like.dtype)
        return self._masks[name]
