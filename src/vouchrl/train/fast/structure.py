"""Whether a model is built so that it can attend over a prefix tree. The answer does not depend on its precision."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionMaskInterface

from vouchrl.train.fast import attention
from vouchrl.train.trl import internals

_FARTHEST = 2**18
_UNDERSTOOD_TENSORS = {"position_ids", "s_aux"}


def why_no_tree(model: Any, tokens: list[int]) -> str | None:
    """Pass `tokens` through the model with attention that mixes nothing, and see what is left."""
    config = model.config.get_text_config()
    name = internals.attention_name(config)
    if name not in ("eager", "sdpa") and not attention.is_flash(name):
        return f"the model was loaded with the attention {name!r}"
    attention.install(model)
    try:
        layers, gradient = _without_mixing(model, tokens)
    except (AttributeError, KeyError, TypeError):  # it has used a mask's rule as a tensor, or dropped our keyword
        return "the model does not leave its masks and its attention to transformers' attention functions"
    middle = len(tokens) // 2
    if not layers or gradient[:middle].any() or gradient[middle + 1 :].any():
        return "the model's tokens meet outside the attention layers that transformers can replace"
    last = min(getattr(config, "max_position_embeddings", None) or _FARTHEST, _FARTHEST) - 1
    for layer in layers:
        given = {name for name, value in layer.others.items() if isinstance(value, Tensor)}
        if unknown := sorted(given - _UNDERSTOOD_TENSORS):
            return f"the model's attention takes a {unknown[0]} of its own"
    rules = {(layer.others["mask"], layer.window) for layer in layers}
    if not all(_is_causal(rule, window, query) for rule, window in rules for query in (last // 3, last)):
        return "the model's attention mask is not a causal one with its layer's window"
    return None


def _without_mixing(model: Any, tokens: list[int]) -> tuple[list[attention.Layer], Tensor]:
    """What the layers ask for, with each mask as a rule, and the middle token's gradient at each token's embedding."""
    layers, embeddings = list[attention.Layer](), list[Tensor]()

    def keep_apart(layer: attention.Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        layers.append(layer)
        own = (value + key.mean(-1, keepdim=True)).mean(1, keepdim=True) + query.mean(-1, keepdim=True)
        return own.transpose(1, 2).contiguous()

    def as_leaf(module: Any, args: Any, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    AttentionMaskInterface.register(attention.NAME, lambda mask_function, **_: mask_function)
    embedding = model.get_input_embeddings()
    ids = torch.tensor([tokens]).to(embedding.weight.device)
    inputs = {"attention_mask": torch.ones_like(ids), "use_cache": False, attention.NAME: keep_apart}
    naming = internals.naming_attention(model.config.get_text_config(), attention.NAME)
    with torch.enable_grad(), naming, embedding.register_forward_hook(as_leaf):
        hidden = model.base_model(input_ids=ids, **inputs).last_hidden_state[0, len(tokens) // 2]
        return layers, torch.autograd.grad(hidden[::2].sum(), embeddings[0])[0][0]


def _is_causal(rule: Any, window: int | None, query: int) -> bool:
    if not callable(rule):
        return False
    keys, first = torch.arange(query + 2), torch.tensor(0)
    expected = (keys <= query) & (keys > query - (window or query + 1))
    return torch.equal(rule(first, first, torch.tensor(query), keys), expected)
