"""The models at a run's two ends, loaded as people load them: its start against the named one, and what it ships."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoTokenizer

from vouchrl.core.errors import described, one_line
from vouchrl.evidence.claims import Claims
from vouchrl.evidence.record import Record, read_record
from vouchrl.runs import layout
from vouchrl.runs.checkpoints import as_sealed
from vouchrl.runs.model_files import READ_BY_LOADERS, differing_keys, saved_models
from vouchrl.runs.plan_agreement import sampling_overrides
from vouchrl.runs.plans import Plan, differences
from vouchrl.train import run_weights
from vouchrl.train.digests import frozen_digest, trained_digest
from vouchrl.train.models import bare
from vouchrl.train.plans import config_settings, tokenizer_digest
from vouchrl.train.rollouts.chat import Chat
from vouchrl.verify.rounding import precision_of


def load_start(run: Path, plan: Plan, base: str | None, chat: Chat, claims: Claims) -> Any:
    """Check the start against the named model, and the plan's facts against the start. Returns it, if it loads."""
    claim, facts, start = claims["start"], plan["model"], run / layout.START
    name = base or facts["source"]
    if not start.is_dir() or not name:
        claim.cannot("the run names no model" if start.is_dir() else "no starting weights were saved")
    try:
        named = run_weights.load_base(plan, base) if claim.is_open else None
    except Exception as error:  # a model that is absent or unknown shows as whatever its loader raises
        claim.cannot(f"{described(error)}; --model can say where the named model is")
        named = None
    if not start.is_dir() or (named is None and plan["lora"] is not None):
        return None
    try:
        if plan["lora"] is None:
            model = run_weights.load_weights(plan, start, None)
        else:
            model = PeftModel.from_pretrained(named, start, config=run_weights.adapter_config(start), is_trainable=True)
    except Exception as error:
        _refute(claims, f"the start does not load on {name} ({described(error)})", None if named else "that is absent")
        return None
    if named is not None:
        _compare_with_named(model, named, plan, name, claims)
        _compare_tokenizers(chat, plan, base, claims)
    if not claim.problems and claim.is_open:
        claim.holds(f"the start has the weights, configuration and tokenizer of {name}")
    for fact in _misstated(model, chat, plan) if not claim.problems else []:
        claims["settings"].problem(f"the plan's {fact} is not that of the run's start")
    if overrides := sampling_overrides(plan):
        claims["settings"].cannot(
            f"the script sampled with {one_line(str(overrides), 100)}, and not as its settings say"
        )
    return model


def _excuse(plan: Plan) -> str | None:
    """Why the weights that an honest run began with may not be those in the named model's files."""
    if "quantised" in (plan["against_replay"] or ""):
        return "they were quantised"
    if (plan["lora"] or {}).get("init_lora_weights", True) not in (True, False, "gaussian"):
        return "the adapter's initialisation changes them"
    is_cast = plan["grpo"]["cast_lm_head_to_fp32"] and plan["model"]["dtype"] != "float32"
    return "the head was cast to float32" if is_cast else None


def _is_cast_of(weight: Tensor, named: Tensor | None) -> bool:
    """A script may have loaded the model in 16 bits and widened it."""
    kinds = (weight.dtype, torch.bfloat16, torch.float16)
    return named is not None and any(torch.equal(weight, named.to(kind).to(weight.dtype)) for kind in kinds)


def _compare_with_named(model: Any, named: Any, plan: Plan, name: str, claims: Claims) -> None:
    claim, is_script = claims["start"], plan["env"]["kind"] == "script"
    if given := run_weights.configured(plan, named.config):
        claim.cannot(f"the run loaded {name} with another {one_line(given[0], 60)}")
    if plan["lora"] is None:
        ours, theirs = model.state_dict(), named.state_dict()
        other = [key for key, weight in ours.items() if not _is_cast_of(weight, theirs.get(key))]
        changed = sorted(differences(config_settings(named.config), config_settings(model.config)).keys() - set(given))
        if other and not (is_script and all(key in theirs and _is_resized(ours[key], theirs[key]) for key in other)):
            _refute(claims, f"the start's {other[0]} is not that of {name}", _excuse(plan))
        elif changed:
            text = f"the start's configuration differs from that of {name} in {one_line(', '.join(changed), 100)}"
            _refute(claims, text, "a script may set that" if is_script else None)
    elif frozen_digest(model) != plan["bound"]["model.frozen"]:
        _refute(claims, f"the run was trained on other weights than those of {name}", _excuse(plan))
    elif plan["model"].get("adapter") or not _is_blank(model):
        _compare_adapters(model, plan, name, claims)
    if trained_digest(model) != plan["model"]["start_sha256"] and not claim.problems:
        _refute(claims, "the starting weights are not those that the plan names", _excuse(plan))


def _is_resized(weight: Tensor, named: Tensor) -> bool:
    rows = min(len(weight), len(named))
    return len(weight) != len(named) and _is_cast_of(weight[:rows], named[:rows])


def _refute(claims: Claims, fault: str, excuse: str | None) -> None:
    claims["start"].cannot(f"{fault}, but {excuse}") if excuse else claims["start"].problem(fault)


def _is_blank(model: Any) -> bool:
    """Whether the adapter adds nothing yet: its second factors are zero, and any module that it copies is the same."""
    weights = dict(model.named_parameters())
    copies = {name: name.replace("modules_to_save.default", "original_module") for name in weights}
    factors = [weight for name, weight in weights.items() if "lora_B" in name or "lora_embedding_A" in name]
    is_unchanged = all(torch.equal(weights[name], weights[other]) for name, other in copies.items() if name != other)
    return bool(factors) and is_unchanged and not any(weight.any() for weight in factors) and _has_own_norms(model)


@torch.no_grad()
def _has_own_norms(model: Any) -> bool:
    """DoRA begins with each output's own norm."""
    for layer in model.modules():
        if "default" in getattr(layer, "lora_magnitude_vector", ()):
            own, base = layer.lora_magnitude_vector["default"].weight.float(), layer.get_base_layer().weight
            norms = base.float().norm(dim=0 if getattr(layer, "fan_in_fan_out", False) else 1)
            if own.shape != norms.shape or not own.allclose(norms, rtol=4 * torch.finfo(base.dtype).eps + 1e-6):
                return False
    return True


def _compare_adapters(model: Any, plan: Plan, name: str, claims: Claims) -> None:
    fault, adapter = f"the start is {name} with an adapter that already changes it", plan["model"].get("adapter")
    if plan["bound"]["model.start"] is None and not adapter:
        claims["start"].problem(f"{fault}, and the plan says that it does not")
    elif adapter:
        try:
            model.load_adapter(adapter, "named")
        except Exception as error:  # an adapter that is absent shows as whatever its loader raises
            claims["start"].cannot(f"{fault}, and {adapter} does not load ({described(error)})")
            return
        weights = dict(model.named_parameters())
        own = [key for key in weights if ".default" in key]
        if not all(_is_cast_of(weights[key], weights.get(key.replace(".default", ".named"))) for key in own):
            claims["start"].problem(f"the start's adapter is not {adapter}")
        claims["start"].checked.append(f"the start's adapter is {adapter}")
        model.delete_adapter("named")
    else:
        is_new = "adapter" in plan["model"] and plan["env"]["kind"] != "script"
        is_blank_at_first = (plan["lora"] or {}).get("init_lora_weights") in (True, "gaussian")
        _refute(claims, fault, None if is_new and is_blank_at_first else "the run does not say where that came from")


def _compare_tokenizers(chat: Chat, plan: Plan, base: str | None, claims: Claims) -> None:
    facts = plan["model"]
    options = {"revision": None if base else facts["revision"], "trust_remote_code": False}
    found = set()
    for source in filter(None, [base or facts["source"], facts.get("adapter")]):
        try:
            found.add(tokenizer_digest(AutoTokenizer.from_pretrained(source, **options)))
        except Exception as error:  # a script may keep its tokenizer elsewhere
            claims["start"].cannot(f"the named model's tokenizer does not load ({described(error)})")
    if found and tokenizer_digest(chat.tokenizer) not in found:
        is_own = plan["env"]["kind"] == "script" or (
            "adapter" not in facts and plan["bound"]["model.start"] and plan["lora"]
        )
        fault = "the start's tokenizer or chat template is not the named model's"
        _refute(claims, fault, "a script or an adapter may bring its own" if is_own else None)


def _misstated(model: Any, chat: Chat, plan: Plan) -> Iterator[str]:
    facts, config = plan["model"], bare(model).config
    is_precise = precision_of(model, plan) == "float32" and not hasattr(config, "num_experts_per_tok")
    # On an accelerator a script can turn TF32 on for the whole process, and on a CPU the setting does nothing.
    may_differ = plan["grpo"]["tf32"] or (is_precise and plan["recorded"]["device"] != "cpu")
    wrong = {
        "model.type": facts["type"] != config.model_type,
        "model.full_precision": facts["full_precision"] != is_precise and not (may_differ or _excuse(plan)),
        "model.stop_tokens": chat.tokenizer.eos_token_id not in plan["bound"]["model.stop_tokens"],
        "model.frozen": plan["lora"] is None and frozen_digest(model) != plan["bound"]["model.frozen"],
    }
    yield from (name for name, is_wrong in wrong.items() if is_wrong)


def check_shipped(record: Record, plan: Plan, base: str | None, claims: Claims) -> Any:
    """Check the newest checkpoint, and each model that a script saved. Returns the first, if it loads."""
    run, claim = record.path.parent, claims["model"]
    if not (steps := layout.checkpoint_steps(run)):
        claim.cannot("the run has no checkpoint")
        return None
    digests = {step: read_record(layout.kept_seal(run, step)).predicate["weights_sha256"] for step in steps}
    newest = run / layout.checkpoint_name(steps[-1])
    try:
        for name in saved_models(record):
            _check_saved(run / name, newest, plan, base, digests, claims)
        with as_sealed(newest) as sealed:
            model = run_weights.load_weights(plan, sealed, base)
    except Exception as error:  # a model that is absent or damaged shows as whatever its loader raises
        fault = f"a model of the run does not load ({described(error)})"
        claim.problem(fault) if claims["start"].status == "holds" else claim.cannot(fault)
        return None
    is_frozen = plan["lora"] is not None or frozen_digest(model) == plan["bound"]["model.frozen"]
    if trained_digest(model) != digests[steps[-1]] or not is_frozen:
        fault, excuse = f"{newest.name} does not load as the weights that its seal names", _excuse(plan)
        claim.cannot(f"{fault}, but {excuse}") if excuse else claim.problem(fault)
    elif claims["updates"].status == "holds":
        claim.holds(f"{newest.name} loads as the weights that were sealed, with the settings files of the start")
    elif not claims.any_fails:
        claim.cannot(f"{newest.name} loads as the weights that were sealed, but its updates are not shown to hold")
    return model


def _check_saved(
    folder: Path, newest: Path, plan: Plan, base: str | None, digests: dict[int, str], claims: Claims
) -> None:
    name, claim = folder.relative_to(newest.parent), claims["model"]
    if (folder / "adapter_config.json").is_file() != (plan["lora"] is not None):
        claim.cannot(f"the script saved another kind of model in {name}/, such as a merged one")
        return
    for file in sorted(path.name for path in folder.iterdir() if READ_BY_LOADERS.fullmatch(path.name)):
        is_settings = file.endswith((".json", ".jinja")) and not file.endswith(".index.json")
        if not (newest / file).is_file() or (is_settings and differing_keys(newest / file, folder / file)):
            claim.problem(f"{name}/{file} is not as in {newest.name}")
    if not claim.problems:
        model = run_weights.load_weights(plan, folder, base)
        if trained_digest(model) not in digests.values() or frozen_digest(model) != plan["bound"]["model.frozen"]:
            claim.problem(f"the model that the script saved in {name}/ is that of no checkpoint")
