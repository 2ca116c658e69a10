"""Whether a run's start is the model that its plan names, and the plan's facts are those of that start."""

import contextlib
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model, get_peft_model_state_dict, load_peft_weights
from torch import Tensor
from transformers import AutoTokenizer

from vouchrl.core.errors import described, one_line
from vouchrl.evidence.claims import Claims
from vouchrl.runs import layout
from vouchrl.runs.plan_agreement import sampling_overrides
from vouchrl.runs.plans import Plan, differences
from vouchrl.train import run_weights
from vouchrl.train.checkpoint_weights import match_adapter
from vouchrl.train.digests import frozen_digest, frozen_weights, tensors_digest, trained_digest
from vouchrl.train.models import bare, generation_settings
from vouchrl.train.plans import FREE_OF_GENERATION, config_settings, tokenizer_digest
from vouchrl.train.rollouts.chat import Chat
from vouchrl.train.rounding import precision_of

_RANDOM_AT_FIRST = (".lora_A.", ".lora_embedding_B")


def is_cast_of(weight: Tensor, other: Tensor | None) -> bool:
    """A script may have narrowed a model to 16 bits, and perhaps widened it again."""
    kinds = (weight.dtype, torch.bfloat16, torch.float16)
    return other is not None and any(torch.equal(weight, other.to(kind).to(weight.dtype)) for kind in kinds)


def why_weights_may_differ(plan: Plan) -> str | None:
    """Why the weights that an honest run began with may not be those in the named model's files."""
    if "quantised" in (plan["against_replay"] or ""):
        return "they were quantised"
    if (plan["lora"] or {}).get("init_lora_weights", True) not in (True, False, "gaussian"):
        return "the adapter's way of initialising cannot be repeated"
    is_cast = plan["grpo"]["cast_lm_head_to_fp32"] and plan["model"]["dtype"] != "float32"
    return "the head was cast to float32" if is_cast else None


class StartCheck:
    """`base` is where the reader says that the named model is."""

    def __init__(self, run: Path, plan: Plan, base: str | None, chat: Chat, claims: Claims) -> None:
        self._folder, self._plan, self._base, self._chat, self._claims = run / layout.START, plan, base, chat, claims
        self._claim, self._name = claims["start"], base or plan["model"]["source"]
        self._is_script = plan["env"]["kind"] == "script"

    def run(self) -> Any:
        """Returns the starting model, if it loads."""
        plan, claim = self._plan, self._claim
        if overrides := sampling_overrides(plan):
            text = f"the script sampled with {one_line(str(overrides), 100)}, and not as its settings say"
            self._claims["settings"].cannot(text)
        if not self._folder.is_dir():
            claim.cannot("no starting weights were saved")
            return None
        named = self._named()
        if named is not None and (given := run_weights.configured(plan, named.config)):
            claim.cannot(f"the run loaded {self._name} with another {one_line(given[0], 60)}")
        model = self._whole(named) if plan["lora"] is None else named and self._adapted(named)
        if model is None or claim.problems:
            return None
        if trained_digest(model) != plan["model"]["start_sha256"]:
            self._refute("the starting weights are not those that the plan names", why_weights_may_differ(plan))
        if named is not None:
            self._compare_tokenizers()
        if claim.is_open:
            where = Path(self._name).resolve() if Path(self._name).is_dir() else self._name
            claim.holds(f"the start has the weights, configuration and tokenizer of {where}")
        for fact in [] if claim.problems else self._misstated(model):
            self._claims["settings"].problem(f"the plan's {fact} is not that of the run's start")
        return model

    def _refute(self, fault: str, excuse: str | None) -> None:
        if excuse:
            self._claim.cannot(f"{fault}, but {excuse}")
        else:
            self._claim.problem(fault)

    def _named(self) -> Any:
        if not self._name:
            self._claim.cannot("the run names no model")
        elif (
            not self._base
            and Path(self._name).exists()
            and self._folder.parent.resolve() in Path(self._name).resolve().parents
        ):
            self._claim.cannot(f"{self._name} is a folder of the run's own; --model can say where the named model is")
        else:
            try:
                return run_weights.load_base(self._plan, self._base)
            except Exception as error:  # a model that is absent or unknown shows as whatever its loader raises
                self._claim.cannot(f"{described(error)}; --model can say where the named model is")
        return None

    def _whole(self, named: Any) -> Any:
        try:
            model = run_weights.load_weights(self._plan, self._folder, None)
        except Exception as error:  # a damaged file shows as whatever its loader raises
            excuse = why_weights_may_differ(self._plan) if named else "nor does the named model"
            self._refute(f"the start does not load ({described(error)})", excuse)
            return None
        if named is None:
            return model
        ours, theirs = model.state_dict(), named.state_dict()
        other = [key for key, weight in ours.items() if not is_cast_of(weight, theirs.get(key))]
        changed = differences(_settings(named), _settings(model)).keys()
        if other and not (
            self._is_script and all(key in theirs and _is_resized(ours[key], theirs[key]) for key in other)
        ):
            self._refute(f"the start's {other[0]} is not that of {self._name}", why_weights_may_differ(self._plan))
        elif names := sorted(changed - set(run_weights.configured(self._plan, named.config))):
            # Before version 3, a recipe's plan could leave out the options that it loaded its model with.
            is_own = self._is_script or self._plan["format"] < 3
            fault = f"the start's configuration differs from that of {self._name} in {one_line(', '.join(names), 100)}"
            self._refute(fault, "the run may have set that" if is_own else None)
        return model

    def _adapted(self, named: Any) -> Any:
        """Compare the start with a new adapter on `named`, before loading it. Its file can hold base weights too."""
        plan, fault = self._plan, f"the run was trained on other weights than those of {self._name}"
        if excuse := why_weights_may_differ(plan):
            self._refute(f"the start may not have the weights of {self._name}", excuse)
            return None
        model = get_peft_model(named, run_weights.adapter_config(self._folder))
        new, saved = (
            get_peft_model_state_dict(model, save_embedding_layers=True),
            load_peft_weights(str(self._folder), "cpu"),
        )
        if frozen_digest(model) != plan["bound"]["model.frozen"]:
            is_resized = any(key in new and _is_resized(weight, new[key]) for key, weight in saved.items())
            is_own = self._is_script and (is_resized or plan["bound"]["model.frozen"] in _cast_digests(model))
            self._refute(fault, "the script resized or cast them" if is_own else _why_quantised_otherwise(plan, model))
            return None
        is_blank = all(_is_as_new(key, weight, new.get(key)) for key, weight in saved.items())
        if plan["model"].get("adapter") or not is_blank:
            self._compare_adapters(saved)
        elif (plan["lora"] or {}).get("init_lora_weights") is True and not all(map(_is_drawn_by_peft, saved.items())):
            self._claim.problem("the first factors of the start's adapter are larger than any that PEFT draws")
        match_adapter(model, self._folder)
        return model

    def _compare_adapters(self, saved: dict[str, Tensor]) -> None:
        plan, adapter = self._plan, self._plan["model"].get("adapter")
        fault = f"the start is {self._name} with an adapter that already changes it"
        if adapter:
            theirs, given = load_peft_weights(adapter, "cpu"), run_weights.adapter_config(Path(adapter))
            is_alike = all(
                getattr(given, name, None) == (plan["lora"] or {}).get(name) for name in ("lora_alpha", "use_rslora")
            )
            if not is_alike or not all(is_cast_of(weight, theirs.get(key)) for key, weight in saved.items()):
                self._claim.problem(f"the start's adapter is not {adapter}")
            self._claim.checked.append(f"the start's adapter is {adapter}")
        elif plan["bound"]["model.start"] is None:
            self._claim.problem(f"{fault}, and the plan says that it does not")
        else:
            is_random = (plan["lora"] or {}).get("init_lora_weights") is False
            is_unsaid = self._is_script or is_random or "adapter" not in plan["model"]
            self._refute(fault, "the run does not say where that came from" if is_unsaid else None)

    def _compare_tokenizers(self) -> None:
        def identity(tokenizer: Any) -> tuple[Any, ...]:
            return tokenizer_digest(tokenizer), tokenizer.bos_token, tokenizer.eos_token

        plan, facts, found = self._plan, self._plan["model"], set()
        sources = [run_weights.named_model(plan, self._base), (facts.get("adapter"), None)]
        for source, revision in sources[: 1 + bool(facts.get("adapter"))]:
            with contextlib.suppress(Exception):  # a script may keep its tokenizer elsewhere, and an adapter have none
                found.add(identity(AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)))
        if identity(self._chat.tokenizer) not in found:
            may_be_an_adapters = "adapter" not in facts and plan["lora"] and plan["bound"]["model.start"]
            excuse = "the run may have brought its own" if self._is_script or may_be_an_adapters or not found else None
            self._refute("the start's tokenizer or chat template is not the named model's", excuse)

    def _misstated(self, model: Any) -> Iterator[str]:
        plan, facts, config = self._plan, self._plan["model"], bare(model).config
        is_precise = precision_of(model, plan) == "float32" and not hasattr(config, "num_experts_per_tok")
        is_precise &= "quantisation" not in facts
        may_differ = plan["grpo"]["tf32"]  # on a CPU the setting does nothing
        wrong = {
            "model.type": facts["type"] not in (config.model_type, type(config).model_type),
            "model.full_precision": facts["full_precision"] != is_precise and not may_differ,
            "model.stop_tokens": self._chat.tokenizer.eos_token_id not in plan["bound"]["model.stop_tokens"],
            "model.frozen": plan["lora"] is None and frozen_digest(model) != plan["bound"]["model.frozen"],
        }
        yield from (name for name, is_wrong in wrong.items() if is_wrong and not why_weights_may_differ(plan))


def _why_quantised_otherwise(plan: Plan, model: Any) -> str | None:
    if "quantisation" not in plan["model"]:
        return None
    then = plan["recorded"]["device"], plan["recorded"].get("package.bitsandbytes")
    is_same = then == (model.device.type, version("bitsandbytes"))
    return None if is_same else "another device or version of bitsandbytes may have quantised them otherwise"


def _settings(model: Any) -> dict[str, Any]:
    generation = generation_settings(model.generation_config)
    own = {
        name: value
        for name, value in generation.items()
        if name not in FREE_OF_GENERATION and not name.startswith("output_")
    }
    return config_settings(model.config) | own


def _is_resized(weight: Tensor, named: Tensor) -> bool:
    rows = min(len(weight), len(named))
    return len(weight) != len(named) and is_cast_of(weight[:rows], named[:rows])


def _cast_digests(model: Any) -> Iterator[str]:
    """What the frozen weights would give if loaded in 16 bits and widened, or if only their norms were widened."""
    yield tensors_digest((name, one.float() if one.ndim == 1 else one) for name, one in frozen_weights(model))
    for kind in (torch.bfloat16, torch.float16):
        yield tensors_digest((name, one.to(kind).to(one.dtype)) for name, one in frozen_weights(model))


def _is_as_new(key: str, weight: Tensor, new: Tensor | None) -> bool:
    if new is None or weight.shape != new.shape:
        return False
    if "lora_magnitude_vector" in key:  # DoRA's are sums, which another machine rounds otherwise
        return weight.float().allclose(new.float(), rtol=2**-7 if is_cast_of(new, new.bfloat16()) else 1e-5)
    return any(part in key for part in _RANDOM_AT_FIRST) or torch.equal(weight, new.to(weight.dtype))


def _is_drawn_by_peft(saved: tuple[str, Tensor]) -> bool:
    """PEFT draws first factors uniformly within 1 / sqrt(inputs), from a random state that a run does not fix."""
    key, weight = saved
    return ".lora_A." not in key or weight.ndim != 2 or bool(weight.abs().max() <= 1.01 * weight.shape[1] ** -0.5)
