"""The parts of an export that need a model: gathering shards, merging an adapter, and loading the result."""

import contextlib
import json
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model, get_peft_model_state_dict, load_peft_weights
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from vouchrl.runs.plans import Plan
from vouchrl.train import run_weights
from vouchrl.train.digests import model_files
from vouchrl.train.shards import gathered


def write_gathered(plan: Plan, saved: Path, folder: Path, base: str | None) -> None:
    """Add the weights in `saved` to `folder`. Settings files that the checkpoint lacked come from the named model."""
    state, (source, revision) = gathered(saved), run_weights.named_model(plan, base)
    named = {"revision": revision, "trust_remote_code": False}
    if not (folder / "tokenizer_config.json").exists():
        AutoTokenizer.from_pretrained(source, **named).save_pretrained(folder)
    if plan["lora"] is not None:
        if not (config := folder / "adapter_config.json").exists():
            config.write_text(json.dumps(plan["lora"], indent=2))
        names = {name.replace(".modules_to_save.default.", ".").replace(".default.", "."): name for name in state}
        tensors = {short: state[name].contiguous() for short, name in names.items() if ".ref." not in name}
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
        return
    settings = folder if (folder / "config.json").exists() else source
    config = AutoConfig.from_pretrained(settings, **named)
    kind = next(tensor.dtype for tensor in state.values() if tensor.is_floating_point())
    model = _whole(run_weights.model_class(plan, config), None, config=config, state_dict=state, dtype=kind)
    with contextlib.suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(settings, revision=revision)
    model.save_pretrained(folder)


def merged(plan: Plan, adapter: Path, base: str | None) -> Any:
    """A quantised base is widened first. Rounding the sum to 4 bits again would lose most of what was learned."""
    if "model.files" in plan["bound"]:  # the weights were sharded, so their digest may be that of a shard
        model = run_weights.load_base(plan, base)
        if model_files(*run_weights.named_model(plan, base)) != plan["bound"]["model.files"]:
            raise ValueError("the base model's files are not those that the run was trained on")
    elif "quantisation" in plan["model"]:
        run_weights.load_weights(plan, adapter, base)
        model = run_weights.load_base(plan, base).dequantize(getattr(torch, plan["model"]["dtype"]))
    else:
        return run_weights.load_weights(plan, adapter, base).merge_and_unload()
    return PeftModel.from_pretrained(model, adapter, config=run_weights.adapter_config(adapter)).merge_and_unload()


def require_loadable(plan: Plan, folder: Path, base: str | None) -> None:
    """Raise unless `folder` has every weight that its model needs. A whole model is loaded without its values."""
    if not (folder / "adapter_config.json").exists():
        if "auto_map" not in json.loads((folder / "config.json").read_bytes()):  # its own code would have to be run
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            _whole(run_weights.model_class(plan, config), folder, device_map="meta", use_kernels=False)
        return
    settings, saved = run_weights.adapter_config(folder), load_peft_weights(str(folder), "cpu")
    source, revision = run_weights.named_model(plan, base)
    try:
        config = AutoConfig.from_pretrained(source, revision=revision, local_files_only=True, trust_remote_code=False)
    except (OSError, ValueError):  # an adapter is exported without its base model too
        return
    with torch.device("meta"):
        kind, settings.init_lora_weights = run_weights.model_class(plan, config), True
        shell = kind(config if isinstance(config, kind.config_class) else config.get_text_config())
        needed = get_peft_model_state_dict(get_peft_model(shell, settings), save_embedding_layers=False)
    wrong = [
        name
        for name, one in needed.items()
        if name not in saved or ("lora_" in name and one.shape != saved[name].shape)
    ]
    if wrong:
        raise ValueError(f"its {wrong[0]} is missing or has another shape")


def _whole(kind: Any, source: Path | None, **options: Any) -> Any:
    model, found = kind.from_pretrained(source, output_loading_info=True, **options)
    if missing := sorted(found["missing_keys"]):
        raise ValueError(f"it has no {missing[0]}")
    return model
