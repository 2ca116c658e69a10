"""Measuring what rounding can do: the same computation again, with every linear layer's output rounded otherwise."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn

from vouchrl.runs.plans import Plan

MARGIN = 4.0
"""How many times the measured rounding a difference must be, to count as a fault."""
SAME_GRADIENT = 1e-4
"""The relative distance within which two gradients agree, before any rounding is measured."""

# The relative error of a layer's output. In 16 bits it is the last rounding's. In 32 the order of a long sum adds more.
_ERRORS = {"float32": 2.0**-20, "tf32": 2.0**-11, "float16": 2.0**-11, "bfloat16": 2.0**-9}


def _formats(model: Any) -> set[str]:
    kinds = {weight.dtype for weight in model.parameters()}
    kinds |= {getattr(module, "compute_dtype", None) for module in model.modules()}  # that of a quantised layer
    return {str(kind).removeprefix("torch.") for kind in kinds} & _ERRORS.keys()


def coarsest_format(model: Any) -> str:
    """The coarsest format in which `model` would compute here and now."""
    names, device = _formats(model), next(model.parameters()).device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        names.add(str(torch.get_autocast_dtype(device)).removeprefix("torch."))
    if device == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        names.add("tf32")
    return max(names or ["float32"], key=_ERRORS.__getitem__)


def precision_of(model: Any, plan: Plan) -> str:
    """The coarsest format in which the run computed: that of its weights, or of the autocast that replay uses too."""
    settings = {"bfloat16": "bf16", "float16": "fp16", "tf32": "tf32"}
    names = _formats(model) | {name for name, setting in settings.items() if plan["grpo"][setting]}
    # On an accelerator a script can turn TF32 on for the whole process, which only this flag then says.
    is_routed = hasattr(model.config, "num_experts_per_tok")
    if plan["recorded"]["device"] != "cpu" and not (plan["model"]["full_precision"] or is_routed):
        names.add("tf32")
    return max(names or ["float32"], key=_ERRORS.__getitem__)


def same_random_state(model: nn.Module) -> AbstractContextManager[None]:
    """Undo the block's random draws, on the CPU and on the devices that hold `model`."""
    devices = list({weight.device for weight in model.parameters() if weight.device.type not in ("cpu", "meta")})
    forked: AbstractContextManager[None] = torch.random.fork_rng(
        devices, device_type=devices[0].type if devices else "cpu"
    )
    return forked


@contextmanager
def other_rounding(model: nn.Module, precision: str, every_layer: bool = False) -> Iterator[None]:
    """`every_layer` is for another implementation of the model, which rounds norms and residuals otherwise too."""

    def disturb(module: nn.Module, args: Any, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.is_floating_point():  # a router returns its choices too
            return output
        noise = torch.randn_like(output, dtype=torch.float32).mul_(_ERRORS[precision])
        return (output + output.detach() * noise).to(output.dtype)

    with ExitStack() as hooks:
        for module in model.modules():
            # transformers' Conv1D is a linear layer too.
            if every_layer or isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":
                hooks.enter_context(module.register_forward_hook(disturb))
        yield


@contextmanager
def narrowed_weights(model: nn.Module) -> Iterator[None]:
    """Compute with the weights that an engine in bfloat16 holds, with any adapter merged, a layer at a time.

    An update that is smaller than a weight's last place is lost there, which changes more than noise would.
    """
    kept: dict[Tensor, Tensor] = {}

    def narrow(module: nn.Module, args: Any) -> None:
        for weight in module.parameters(recurse=False):
            if weight.dtype == torch.float32:
                kept[weight], weight.data = weight.data, weight.data.bfloat16().float()

    def restore(module: nn.Module, *_: Any) -> None:
        for weight in kept.keys() & set(module.parameters(recurse=False)):
            weight.data = kept.pop(weight)

    def merge(layer: Any, args: Any, output: Tensor) -> Tensor:
        deltas = [layer.get_delta_weight(name).float() for name in layer.active_adapters if name in layer.lora_A]
        whole = dequantize_module_weight(layer.get_base_layer()).float() + sum(deltas)
        return output + F.linear(args[0].float(), whole.bfloat16().float() - whole).to(output.dtype)

    adapted = [m for m in model.modules() if isinstance(m, LoraLayer) and isinstance(m.get_base_layer(), nn.Linear)]
    within = {module for layer in adapted for module in layer.modules()}
    with ExitStack() as hooks:
        for layer in adapted:
            hooks.enter_context(layer.register_forward_hook(merge))
        for module in set(model.modules()) - within:
            hooks.enter_context(module.register_forward_pre_hook(narrow))
            hooks.enter_context(module.register_forward_hook(restore, always_call=True))
        yield
