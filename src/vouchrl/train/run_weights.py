"""Loading a run's weights. The run may be a stranger's, so no code that it names is executed."""

import contextlib
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig, PeftModel
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    GenerationMixin,
    PreTrainedModel,
)

from vouchrl.runs.plans import Plan
from vouchrl.train import quantised
from vouchrl.train.checkpoint_weights import match_adapter
from vouchrl.train.digests import frozen_digest
from vouchrl.train.plans import config_settings
from vouchrl.train.trl import internals


def loaded(plan: Plan, source: str | Path, **options: Any) -> Any:
    """The whole model in `source`, as the run had it: of its class, in its precision, and quantised alike."""
    facts = plan["model"]
    # Any other attention could name a kernel to download.
    attention = "eager" if facts["attention"] == "eager" else "sdpa"
    options = {"dtype": facts["dtype"], "attn_implementation": attention, "trust_remote_code": False, **options}
    if quantisation := facts.get("quantisation"):
        options |= quantised.loading_options(quantisation)
    config = AutoConfig.from_pretrained(source, revision=options.get("revision"), trust_remote_code=False)
    if not internals.has_sdpa(model_class(plan, config)):
        options["attn_implementation"] = "eager"
    model = (_named_class(plan, config) or AutoModelForCausalLM).from_pretrained(source, **options)
    quantised.keep_layout(model)
    if quantisation and quantisation["dtype"] != facts["dtype"]:  # as `prepare_model_for_kbit_training` widens it
        for weight in model.parameters():
            if type(weight) is nn.Parameter:
                weight.data = weight.data.to(getattr(torch, facts["dtype"]))
    return model


def _named_class(plan: Plan, config: Any) -> Any:
    """The class that TRL loads. None if the script loaded another, such as the text part of one that takes images."""
    named: Any = getattr(transformers, next(iter(config.architectures or [""])), None)
    is_model = isinstance(named, type) and issubclass(named, PreTrainedModel) and issubclass(named, GenerationMixin)
    return named if is_model and named.config_class.model_type == plan["model"]["type"] else None


def model_class(plan: Plan, config: Any) -> Any:
    if (kind := _named_class(plan, config)) is None and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"transformers has no causal model of the type {config.model_type}")
    return kind or MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def named_model(plan: Plan, source: str | None) -> tuple[str, str | None]:
    """Where the named model is, and at which revision: in `source`, or else where the run found it."""
    return (source, None) if source else (plan["model"]["source"], plan["model"]["revision"])


def load_base(plan: Plan, source: str | None) -> Any:
    """The model that the run's adapter sits on."""
    name, revision = named_model(plan, source)
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise FileNotFoundError(f"{name} is not a folder here")
    return loaded(plan, name, revision=revision)


def adapter_config(folder: Path) -> Any:
    config = PeftConfig.from_pretrained(str(folder))
    if getattr(config, "megatron_config", None):
        raise ValueError("the adapter names a module to import")
    config.inference_mode = False
    return config


def load_weights(plan: Plan, folder: Path, base: str | None) -> Any:
    """The model in `folder`, which is the run's start or a checkpoint. Raises `ValueError` if the base is another."""
    if plan["lora"] is None:
        model = loaded(plan, folder, use_safetensors=True)
        for name in plan["model"]["not_trained"]:
            model.get_parameter(name).requires_grad_(False)
        return model
    model = PeftModel.from_pretrained(load_base(plan, base), folder, config=adapter_config(folder), is_trainable=True)
    match_adapter(model, folder)
    require_same_base(plan, model)
    return model


def restore_padding(plan: Plan, model: Any, base: str | None) -> None:
    """Training writes the tokenizer's padding token into the configuration, and leaves the embedding as it was."""
    embedding = model.get_input_embeddings()
    if "padding_token" in plan["model"]:
        embedding.padding_idx = plan["model"]["padding_token"]
    elif getattr(embedding, "padding_idx", None) is not None:
        with contextlib.suppress(OSError, ValueError):  # without the named model, the saved one's is the best guess
            named = AutoConfig.from_pretrained(base or plan["model"]["source"], trust_remote_code=False)
            embedding.padding_idx = getattr(named.get_text_config(), "pad_token_id", None)


def require_same_base(plan: Plan, model: Any) -> None:
    if frozen_digest(model) != plan["bound"]["model.frozen"]:
        raise ValueError("the base model's weights are not those that the run was trained on")


def configured(plan: Plan, config: Any) -> list[str]:
    """The fields of the named model's `config` that the run's `model_init_kwargs` changed."""
    given, own = plan["grpo"]["model_init_kwargs"] or {}, config_settings(config)
    given = {name: value for name, value in given.items() if name != "quantization_config"}  # `loaded` applies it
    return sorted(name for name, value in given.items() if own.get(name, value) != value)
