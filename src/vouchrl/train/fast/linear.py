"""Linear and LoRA layers with fewer steps and fewer passes over memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

Forward = Callable[[Tensor], Tensor]

_FEW_ROWS = 48
_SLICE = 32  # output features; a slice of the weight this size stays in the core's own cache


def _product(layer: nn.Linear) -> Forward:
    """`layer` over [tokens, features]."""
    weight, bias = layer.weight.detach(), layer.bias
    if weight.device.type != "cpu" or weight.dtype != torch.float32 or len(weight) % _SLICE:
        return lambda rows: F.linear(rows, weight, bias)
    slices = weight.unflatten(0, (-1, _SLICE)).mT
    count = len(slices)

    def product(rows: Tensor) -> Tensor:
        if (height := rows.shape[0]) > _FEW_ROWS:
            return F.linear(rows, weight, bias)
        # For one large product BLAS repacks the whole weight, which a handful of rows does not repay.
        output = torch.bmm(rows.expand(count, -1, -1), slices).transpose(0, 1).reshape(height, -1)
        return output if bias is None else output.add_(bias)

    return product


def _plain(layer: nn.Linear) -> Forward:
    product = _product(layer)
    return lambda inputs: product(inputs.flatten(0, -2)).view(*inputs.shape[:-1], -1)


def _adapted(layer: Any) -> Forward:
    name = layer.active_adapters[0]
    product, dtype = _product(layer.base_layer), layer.base_layer.weight.dtype
    down, up = layer.lora_A[name].weight.detach().to(dtype).T, layer.lora_B[name].weight.detach().to(dtype).T
    scale = layer.scaling[name]

    def forward(inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        return torch.addmm(product(rows), torch.mm(rows, down), up, alpha=scale).view(*inputs.shape[:-1], -1)

    return forward


def _untouched(layer: nn.Module, kind: type) -> bool:
    """Whether `layer` is exactly a `kind`: not quantised, offloaded, hooked or patched by anyone."""
    return type(layer) is kind and not (layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))


def _is_plain_lora(layer: Any) -> bool:
    if not _untouched(layer, lora.Linear) or not _untouched(layer.base_layer, nn.Linear):
        return False
    names = layer.active_adapters
    if len(names) != 1 or names[0] not in layer.lora_A or layer.lora_variant or layer.merged or layer.disable_adapters:
        return False
    return layer.lora_B[names[0]].bias is None


def _adapted_for_training(layer: Any) -> Forward:
    name, base = layer.active_adapters[0], layer.base_layer
    down, up, scale = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]

    def forward(inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        output = F.linear(rows, base.weight, base.bias).addmm_(F.linear(rows, down) * scale, up.T)
        return output.view(*inputs.shape[:-1], -1)

    return forward


def training_forwards(model: nn.Module) -> dict[nn.Module, Forward]:
    """A stand-in for each LoRA layer without dropout, which adds its update in place and keeps the graph."""

    def fits(layer: Any) -> bool:
        name = layer.active_adapters[0]
        return not getattr(layer.lora_dropout[name], "p", 0) and layer.lora_A[name].weight.dtype == layer.weight.dtype

    return {layer: _adapted_for_training(layer) for layer in model.modules() if _is_plain_lora(layer) and fits(layer)}


@contextmanager
def using(forwards: dict[nn.Module, Forward]) -> Iterator[None]:
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]


def sampling_forwards(model: nn.Module) -> dict[nn.Module, Forward]:
    """A stand-in for the `forward` of each ordinary linear layer, good until the weights change. None has dropout."""
    forwards: dict[nn.Module, Forward] = {}

    def visit(module: nn.Module) -> None:
        if _is_plain_lora(module):
            forwards[module] = _adapted(module)
        elif isinstance(module, nn.Linear) and _untouched(module, nn.Linear):
            forwards[module] = _plain(module)
        elif not isinstance(module, lora.LoraLayer):
            for child in module.children():
                visit(child)

    visit(model)
    return forwards
