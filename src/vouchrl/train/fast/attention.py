"""Our own attention, plugged into a model through transformers' attention interface.

A forward pass that is given `vouchrl_attention=` uses that object in every layer. Any other forward pass of the same
model is left as it was.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from vouchrl.train.fast.shapes import without_cudnn
from vouchrl.train.trl import internals

NAME = "vouchrl_attention"


@dataclass(frozen=True)
class Layer:
    """What one attention layer asks for."""

    index: int
    scale: float | None
    window: int | None
    softcap: float | None
    sinks: Tensor | None
    """For each head, a score that takes its share of the softmax and has no value."""
    dropout: float
    flash: Callable[..., tuple[Tensor, Any]] | None
    """The flash attention that the model was loaded with, if it was."""
    others: dict[str, Any]
    """The layer's mask and its keywords, which the check of a model reads."""

    @property
    def is_fused(self) -> bool:
        """Whether torch has a kernel for it."""
        return self.softcap is None and self.sinks is None


class Attention(Protocol):
    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Map three [1, heads, tokens, width] tensors to [1, tokens, heads, width]."""


def install(model: nn.Module) -> None:
    """Let `model`'s attention layers take an `Attention`."""
    AttentionInterface.register(NAME, _dispatch)
    for module in model.modules():
        if "Attention" in type(module).__name__ and "config" in vars(module) and not hasattr(module, "vouchrl_configs"):
            vars(module)["vouchrl_configs"] = (module.config, internals.with_attention(module.config, NAME))
            module.register_forward_pre_hook(_choose_config, with_kwargs=True)


def _choose_config(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    # A layer reads the implementation's name from its config. The choice is made per call, and not around the forward
    # pass, because gradient checkpointing calls the layer again during the backward pass.
    state = vars(module)
    state["config"] = state["vouchrl_configs"][NAME in kwargs]


def is_flash(name: str | None) -> bool:
    return "flash" in (name or "")


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **kwargs: Any
) -> tuple[Tensor, None]:
    attention, own = kwargs.pop(NAME), module.vouchrl_configs[0]
    vars(module)["config"], name = own, internals.attention_name(own)  # flash attention reads its version there
    layer = Layer(
        index=module.layer_idx,
        scale=kwargs.get("scaling"),
        window=kwargs.get("sliding_window"),
        softcap=kwargs.get("softcap"),
        sinks=kwargs.get("s_aux"),
        dropout=kwargs.get("dropout", 0.0),
        flash=functools.partial(AttentionInterface()[name], module, **kwargs) if is_flash(name) else None,
        others={**kwargs, "mask": attention_mask},
    )
    # Under autocast the rotary embedding can leave queries and keys wider than values.
    return attention(layer, query.to(value.dtype), key.to(value.dtype), value), None


def model_inputs(tokens: Any, positions: Any, attention: Attention, device: torch.device) -> dict[str, Any]:
    """The keywords for a forward pass over one row of tokens under `attention`."""
    return {
        "input_ids": torch.as_tensor(tokens, device=device)[None],
        "position_ids": torch.as_tensor(positions, device=device)[None],
        # transformers takes any four-dimensional mask as ready, and so builds no [tokens, tokens] mask of its own.
        "attention_mask": torch.zeros(1, 1, 1, 1, device=device),
        "use_cache": False,
        NAME: attention,
    }


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask in the form that kernels use, so that they do not each convert and keep a copy."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def attend(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool = False
) -> Tensor:
    """Attention over [batch, heads, tokens, width] tensors, with an additive mask or else a causal one or none."""
    repeats, is_cpu = query.shape[1] // key.shape[1], query.device.type == "cpu"
    is_dense = mask is not None and mask.device == query.device  # torch keeps a causal bias on the host
    # An accelerator's fused kernels take grouped heads only in 16 bits and without a mask.
    if repeats > 1 and not (layer.is_fused and (is_cpu or (query.element_size() == 2 and not is_dense))):
        key, value = (x[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for x in (key, value))
        repeats = 1
    if layer.is_fused:
        with without_cudnn() if is_dense and not is_cpu else contextlib.nullcontext():
            return F.scaled_dot_product_attention(
                query, key, value, mask, layer.dropout, causal, scale=layer.scale, enable_gqa=repeats > 1
            )
    weights = attention_weights(layer, query @ key.mT, query.shape[-1], mask)
    return F.dropout(weights.to(value.dtype), layer.dropout) @ value


def attention_weights(layer: Layer, products: Tensor, width: int, mask: Tensor | None) -> Tensor:
    """From the products of queries and keys of that `width`, in float32."""
    scores = products * ((layer.scale or width**-0.5) / (layer.softcap or 1))
    scores = scores if layer.softcap is None else scores.tanh() * layer.softcap
    scores = scores if mask is None else scores + mask
    if layer.sinks is not None:
        sinks = layer.sinks.view(1, scores.shape[1], -1, 1).to(scores.dtype).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sinks], -1)
    return scores.softmax(-1, dtype=torch.float32)[..., : products.shape[-1]]
