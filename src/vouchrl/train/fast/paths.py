"""Which of the fast paths a model and its settings allow, and why not the others."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from vouchrl.core.errors import InputError
from vouchrl.train.models import is_sharded
from vouchrl.train.samplers.decoding import unsupported_settings
from vouchrl.train.trl.config_fields import unknown_settings

_VLLM = "vLLM samples"
_MICRO_BATCH_FREE_LOSSES = {"cispo", "dapo", "dr_grpo", "grpo", "luspo", "sapo", "vespo"}


class FastPath(NamedTuple):
    reason: str | None
    """Why the work is left to TRL, or None if the fast path is taken."""

    @property
    def enabled(self) -> bool:
        return self.reason is None


class FastPaths(NamedTuple):
    sampler: FastPath
    packed_loss: FastPath
    skipping: FastPath
    regrouping: FastPath

    @classmethod
    def of(
        cls,
        config: Any,
        args: Any,
        adapter: Any,
        generation_settings: dict[str, Any],
        off: Mapping[str, str],
        check: Callable[[str], str | None] = lambda path: None,
    ) -> "FastPaths":
        """`off` gives the reason for each path that the user, or what they did to the model, has turned off.

        `check` is asked about a path that the settings allow, and says why the model or the device does not.
        """
        neither = _why_no_fast_path(args, adapter)
        loss = neither or _why_every_token_counts(config.get_text_config(), args) or off.get("packed_loss")
        packing = loss or check("packed_loss")
        return cls(
            FastPath(neither or _why_no_sampler(args, generation_settings) or off.get("sampler") or check("sampler")),
            FastPath(packing),
            FastPath(loss or _why_no_skipping(args) or off.get("skipping") or check("skipping")),
            FastPath(packing or _why_no_regrouping(args) or off.get("regrouping")),
        )

    def as_json(self) -> dict[str, Any]:
        return {name: {"on": path.enabled, "reason": path.reason} for name, path in self._asdict().items()}

    def notice(self) -> str | None:
        """What to tell the user about the work that is left to TRL."""
        if not self.sampler.enabled and self.sampler == self.packed_loss:
            return f"sampling and the loss take TRL's own path: {self.sampler.reason}"
        loss = "the loss, but for skipping," if self.skipping.enabled else "the loss"
        parts = {"sampling": self.sampler.reason != _VLLM and self.sampler.reason, loss: self.packed_loss.reason}
        return "; ".join(f"{part} takes TRL's own path: {why}" for part, why in parts.items() if why) or None


def turned_off(switches: Mapping[str, bool]) -> dict[str, str]:
    """Check a user's switches, and return a reason for each path that is off."""
    if unknown := sorted(switches.keys() - set(FastPaths._fields)):
        raise InputError(f"there is no fast path {unknown[0]!r}; they are {', '.join(FastPaths._fields)}")
    if wrong := [name for name, is_on in switches.items() if not isinstance(is_on, bool)]:
        raise InputError(f"the switch of the fast path {wrong[0]!r} must be True or False")
    return {name: "the fast path is turned off" for name, is_on in switches.items() if not is_on}


def _why_no_fast_path(args: Any, peft_config: Any) -> str | None:
    """Why neither the sampler nor the loss can take a fast path, whatever the model."""
    if peft_config is not None and peft_config.peft_type != "LORA":
        return "the adapter is not LoRA"
    if getattr(peft_config, "alora_invocation_tokens", None) or getattr(peft_config, "layer_replication", None):
        return "activated LoRA and replicated layers are not tested"
    if is_sharded(args):
        return "the weights are sharded"
    if args.device.type in ("xla", "neuron") or args.torch_compile:
        return "a compiled model needs fixed shapes"
    if args.neftune_noise_alpha is not None:
        return "NEFTune scales its noise by the length of the batch"
    if unknown := unknown_settings(vars(args)):
        return f"the setting {unknown[0]!r} is newer than this vouchrl"
    return None


def _why_no_sampler(args: Any, generation_settings: dict[str, Any]) -> str | None:
    """Why TRL has to do the sampling."""
    if args.use_vllm:
        return _VLLM
    if args.use_transformers_continuous_batching:
        return "another generation engine is configured"
    if unknown := unsupported_settings(generation_settings):
        return f"generation setting {unknown[0]!r} is not supported"
    return None


def _why_every_token_counts(config: Any, args: Any) -> str | None:
    """Why the loss needs a pass over each token of each episode."""
    coefficient = args.router_aux_loss_coef
    if coefficient is None:
        coefficient = getattr(config, "router_aux_loss_coef", 0.0)
    if coefficient and hasattr(config, "output_router_logits"):
        return "the router's auxiliary loss counts every copy of a prompt (router_aux_loss_coef=0 turns it off)"
    return None


def _why_no_skipping(args: Any) -> str | None:
    """Why an episode without advantage still has a gradient, or changes the others'."""
    if args.beta != 0:
        return "the KL term gives every episode a gradient"
    return _couples_episodes(args)


def _why_no_regrouping(args: Any) -> str | None:
    """Why moving an episode to another micro-batch of the same step would change the gradient."""
    if args.loss_type not in _MICRO_BATCH_FREE_LOSSES:
        return f"the {args.loss_type} loss is normalised by micro-batch"
    return _couples_episodes(args)


def _couples_episodes(args: Any) -> str | None:
    if args.entropy_coef != 0 or args.use_adaptive_entropy or args.top_entropy_quantile < 1:
        return "the loss uses the entropy of every token in a micro-batch"
    return None
