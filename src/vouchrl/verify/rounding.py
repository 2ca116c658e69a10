"""Measuring what rounding can do: the same computation again, with every linear layer's output rounded otherwise."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vouchrl.runs.plans import Plan

MARGIN = 4.0
"""How many times the measured rounding a difference must be, to count as forgery."""

# The relative error of a layer's output. In 16 bits it is the last rounding's. In 32 the order of a long sum adds more.
_ERRORS = {"float32": 2.0**-20, "tf32": 2.0**-11, "float16": 2.0**-11, "bfloat16": 2.0**-9}


def precision_of(model: Any, plan: Plan) -> str:
    """The coarsest format in which the run computed: that of its weights, or of the autocast that replay uses too."""
    names = {str(weight.dtype).removeprefix("torch.") for weight in model.parameters()} & _ERRORS.keys()
    settings = {"bfloat16": "bf16", "float16": "fp16", "tf32": "tf32"}
    names |= {name for name, setting in settings.items() if plan["grpo"][setting]}
    # On an accelerator a script can turn TF32 on for the whole process, which only this flag then says.
    is_routed = hasattr(model.config, "num_experts_per_tok")
    if plan["recorded"]["device"] != "cpu" and not (plan["model"]["full_precision"] or is_routed):
        names.add("tf32")
    return max(names or ["float32"], key=_ERRORS.__getitem__)


@contextmanager
def other_rounding(model: nn.Module, precision: str) -> Iterator[None]:
    def disturb(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        noise = torch.randn_like(output, dtype=torch.float32).mul_(_ERRORS[precision])
        return (output + output.detach() * noise).to(output.dtype)

    with ExitStack() as hooks:
        for module in model.modules():
            # transformers' Conv1D is a linear layer too.
            if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":
                hooks.enter_context(module.register_forward_hook(disturb))
        yield
