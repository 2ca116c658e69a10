"""Loading a run's weights. The run may be a stranger's, so no code that it names is executed."""

import contextlib
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

from vouchrl.runs.plans import Plan
from vouchrl.train.digests import frozen_digest
from vouchrl.train.plans import config_settings


def loading_options(plan: Plan) -> dict[str, Any]:
    # Any other attention could name a kernel to download.
    attention = "eager" if plan["model"]["attention"] == "eager" else "sdpa"
    return {"dtype": plan["model"]["dtype"], "attn_implementation": attention, "trust_remote_code": False}


def load_base(plan: Plan, source: str | None) -> Any:
    """The model that the run's adapter sits on, from `source` or else from where the run found it."""
    if Path(name := source or plan["model"]["source"]).is_absolute() and not Path(name).is_dir():
        raise FileNotFoundError(f"{name} is not a folder here")
    revision = None if source else plan["model"]["revision"]
    return AutoModelForCausalLM.from_pretrained(name, revision=revision, **loading_options(plan))


def adapter_config(folder: Path) -> Any:
    config = PeftConfig.from_pretrained(str(folder))
    if getattr(config, "megatron_config", None):
        raise ValueError("the adapter names a module to import")
    config.inference_mode = False
    return config


def load_weights(plan: Plan, folder: Path, base: str | None) -> Any:
    """The model in `folder`, which is the run's start or a checkpoint. Raises `ValueError` if the base is another."""
    if plan["lora"] is None:
        model = AutoModelForCausalLM.from_pretrained(folder, use_safetensors=True, **loading_options(plan))
        for name in plan["model"]["not_trained"]:
            model.get_parameter(name).requires_grad_(False)
        return model
    model = PeftModel.from_pretrained(load_base(plan, base), folder, config=adapter_config(folder), is_trainable=True)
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
    return sorted(name for name, value in given.items() if own.get(name, value) != value)
