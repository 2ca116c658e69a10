"""Base models that bitsandbytes has quantised, as QLoRA uses them."""

from typing import Any

from transformers import BitsAndBytesConfig

from vouchrl.evidence.canonical import plain
from vouchrl.train.models import bare

# The plan may be a stranger's, so a loader is given these settings alone.
_SETTINGS = (
    "bnb_4bit_compute_dtype", "bnb_4bit_quant_storage", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant",
    "llm_int8_skip_modules",
)  # fmt: skip


def keep_layout(model: Any) -> None:
    """On some CPUs a 4-bit layer repacks its weight at its first pass without dropout, and then has no gradient."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False


def quantisation_of(model: Any) -> dict[str, Any] | None:
    """How `model` was quantised to 4 bits, with the `dtype` that its weights had before. None if it was not."""
    model = bare(model)
    if not getattr(model, "is_loaded_in_4bit", False):
        return None
    settings = model.hf_quantizer.quantization_config.to_dict()
    states = filter(None, (getattr(weight, "quant_state", None) for weight in model.parameters()))
    kind = next((state.dtype for state in states), model.dtype)
    return dict(plain({name: settings[name] for name in _SETTINGS}), dtype=str(kind).removeprefix("torch."))


def loading_options(quantisation: dict[str, Any]) -> dict[str, Any]:
    config = BitsAndBytesConfig(load_in_4bit=True, **{name: quantisation[name] for name in _SETTINGS})
    return {"quantization_config": config, "dtype": quantisation["dtype"]}
