"""Linear and LoRA layers with fewer steps and fewer passes over memory."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from vouchrl.train.fast.frozen import Pack, pack_of
from vouchrl.train.fast.reuse import is_kept

Forward = Callable[[Tensor], Tensor]

_FEW_ROWS = 48
_SLICE = 32  # output features; a slice of the weight this size stays in the core's own cache
_JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # layers that usually take the same input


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


class _Joined:
    """Stand-ins for layers whose frozen weights are in one pack. The first that gets an input computes for them all."""

    def __init__(self, layers: list[Any], pack: Pack) -> None:
        self._pack, self._biases = pack, [_base(layer).bias for layer in layers]
        adapted = {place: layer for place, layer in enumerate(layers) if isinstance(layer, lora.Linear)}
        names = {place: layer.active_adapters[0] for place, layer in adapted.items()}
        downs = [layer.lora_A[names[place]].weight * layer.scaling[names[place]] for place, layer in adapted.items()]
        self._ranks, self._down = [len(down) for down in downs], torch.cat(downs).T if downs else None
        self._ups = {place: layer.lora_B[names[place]].weight.T for place, layer in adapted.items()}
        self._inputs: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def forward(self, place: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or place not in self._outputs:
            self._outputs = self._all(inputs.flatten(0, -2))
        output, bias = self._outputs.pop(place), self._biases[place]
        self._inputs = inputs if self._outputs else None
        return (output if bias is None else output.add_(bias)).view(*inputs.shape[:-1], -1)

    def _all(self, rows: Tensor) -> dict[int, Tensor]:
        lows = iter(() if self._down is None else torch.mm(rows, self._down).split_with_sizes(self._ranks, 1))
        # Autograd and `reuse` need the product unchanged. Neither has a part in a step of decoding.
        is_spare = torch.is_inference_mode_enabled() and not is_kept()
        add, same = (Tensor.addmm_, lambda part: part) if is_spare else (Tensor.addmm, Tensor.clone)
        parts = enumerate(self._pack(rows))
        return {
            place: add(part, next(lows), self._ups[place]) if place in self._ups else same(part)
            for place, part in parts
        }


def is_packed(forward: Forward) -> bool:
    return isinstance(forward, functools.partial)


def _base(layer: Any) -> Any:
    return layer.base_layer if isinstance(layer, lora.Linear) else layer


def _has_one_type(layer: Any) -> bool:
    return layer is _base(layer) or layer.lora_A[layer.active_adapters[0]].weight.dtype == layer.weight.dtype


def _ordinary_layers(module: nn.Module) -> Iterator[list[Any]]:
    """The linear and LoRA layers that nothing has changed, with those together that can be joined."""
    found = {}
    for name, child in module.named_children():
        if _is_plain_lora(child) or _untouched(child, nn.Linear):
            found[name] = child
        elif not isinstance(child, lora.LoraLayer):
            yield from _ordinary_layers(child)
    for names in _JOINED:
        if found.keys() >= set(names) and len({found[name].in_features for name in names}) == 1:
            yield [found.pop(name) for name in names]
    yield from ([layer] for layer in found.values())


def _forwards(groups: Iterable[list[Any]], unpacked: Callable[[Any], Forward | None]) -> dict[nn.Module, Forward]:
    forwards: dict[nn.Module, Forward] = {}
    for layers in groups:
        if all(map(_has_one_type, layers)) and (pack := pack_of(list(map(_base, layers)))):
            joined = _Joined(layers, pack)
            forwards |= {layer: functools.partial(joined.forward, place) for place, layer in enumerate(layers)}
        else:
            forwards |= {layer: forward for layer in layers if (forward := unpacked(layer))}
    return forwards


def training_forwards(model: nn.Module) -> dict[nn.Module, Forward]:
    """Stand-ins for one pass, which keep the graph. A LoRA layer with dropout has none."""

    def has_dropout(layer: Any) -> bool:
        return layer is not _base(layer) and bool(getattr(layer.lora_dropout[layer.active_adapters[0]], "p", 0))

    def unpacked(layer: Any) -> Forward | None:
        return _adapted_for_training(layer) if layer is not _base(layer) and _has_one_type(layer) else None

    return _forwards((layers for layers in _ordinary_layers(model) if not any(map(has_dropout, layers))), unpacked)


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
    with torch.no_grad():
        return _forwards(_ordinary_layers(model), lambda layer: (_plain if layer is _base(layer) else _adapted)(layer))
