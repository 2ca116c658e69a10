"""Log-probabilities for the loss, from one pass over a micro-batch's prefix tree."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vouchrl.train.fast.attention import model_inputs
from vouchrl.train.fast.gather import Gather
from vouchrl.train.fast.linear import is_packed, training_forwards, using
from vouchrl.train.fast.reuse import reusing
from vouchrl.train.fast.tree import Tree
from vouchrl.train.fast.tree_attention import TreeAttention
from vouchrl.train.loss.batch import Batch, loss_mask
from vouchrl.train.loss.checks import per_token
from vouchrl.train.trl import internals

_CPU_TILE = 2**19  # logits at a time in TRL's head, which makes a dozen passes over them: these stay in cache


@contextmanager
def _cpu_shortcuts(backbone: Any, device: torch.device, targets: int) -> Iterator[bool]:
    """Yields whether any layer has packed weights, and so may have kept its products."""
    if device.type != "cpu":
        yield False
        return
    # A checkpointed layer runs again after the block has ended, and must then take the same steps.
    is_plain = not internals.is_checkpointing(backbone) and not torch.is_autocast_enabled("cpu")
    head = nullcontext() if torch.is_autocast_enabled("cpu") else internals.cpu_head()
    forwards = training_forwards(backbone) if is_plain else {}
    with internals.head_tile(max(_CPU_TILE // targets, 1024)), head, using(forwards):
        yield any(map(is_packed, forwards.values()))


def packed_logps(
    model: nn.Module,
    backbone: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor,
    wanted: Tensor,
    supports: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The log-probability and entropy at each `wanted` completion token, and zero elsewhere.

    `input_ids` and `attention_mask` are TRL's padded [rows, prompt + completion] batch, and `wanted` is
    [rows, completion]. `model` may be wrapped, has TRL's fused head and holds `backbone`. It is called exactly once,
    even when nothing is wanted: other ranks wait for its gradients, and AdamW skips a weight that has none.
    With `supports`, which are TRL's sampling masks, each log-probability is normalised among its candidates.
    """
    ids, real = input_ids.cpu().numpy(), attention_mask.bool().cpu().numpy()
    chosen = wanted.bool().cpu().numpy()
    prompt_width = ids.shape[1] - chosen.shape[1]

    sequences, places, labels, prompt_lengths = [], [], [], []
    for row in np.flatnonzero(chosen.any(1)):
        columns = prompt_width + np.flatnonzero(chosen[row])
        sequences.append(ids[row, : columns[-1]][real[row, : columns[-1]]].tolist())
        places.append(real[row].cumsum()[columns] - 2)  # the token before each wanted one predicts it
        labels.append(ids[row, columns])
        prompt_lengths.append(int(real[row, :prompt_width].sum()))
    count = int(chosen.sum())
    if not count:
        sequences, places, labels, prompt_lengths = [[int(ids[0, -1])]], [np.zeros(1, np.int64)], [ids[0, -1:]], [1]

    tree = Tree(sequences)
    nodes = np.concatenate([path[place] for path, place in zip(tree.paths, places, strict=True)])
    pairs, device, options = np.stack([nodes, np.concatenate(labels)]), input_ids.device, {}
    if supports is not None and count:  # rounding can give two samples of one context different candidates
        inverse, options = np.arange(count), {"support_ids": supports[wanted.bool()][None]}
    else:
        pairs, inverse = np.unique(pairs, axis=1, return_inverse=True)
    sources, picked = Gather(pairs[0], device), Gather(inverse.reshape(-1)[:count], device)

    def keep_sources(module: nn.Module, args: Any, output: Any) -> None:
        output.last_hidden_state = sources(output.last_hidden_state[0])[None]

    prompts = np.concatenate([path[:length] for path, length in zip(tree.paths, prompt_lengths, strict=True)])
    with backbone.register_forward_hook(keep_sources), _cpu_shortcuts(backbone, device, pairs.shape[1]) as has_packs:
        over = TreeAttention(tree, np.arange(len(tree)), device, prompts if has_packs else None)
        inputs = model_inputs(tree.tokens, tree.positions, over, device)
        with reusing(tree, prompt_lengths):
            output = model(**inputs, shift_labels=torch.from_numpy(pairs[1:]).to(device), fused_lm_head=True, **options)

    def spread(values: Tensor) -> Tensor:
        return values.new_zeros(chosen.shape).masked_scatter(wanted.bool().to(values.device), picked(values[0]))

    return spread(output.log_probs), None if output.entropy is None else spread(output.entropy)


def fill_in_skipped(inputs: Batch, computed: Tensor, logps: Tensor, entropies: Tensor) -> tuple[Tensor, Tensor]:
    """Constants for the tokens that had no forward pass, such that TRL's ratios and metrics keep their meaning."""
    for name in ("old_per_token_logps", "sampling_per_token_logps", "ref_per_token_logps"):
        if isinstance(known := inputs.get(name), Tensor):
            logps = torch.where(computed, logps, known.nan_to_num())
            break
    skipped = loss_mask(inputs) & ~computed
    if skipped.any():
        known = per_token([e.entropies for e in inputs.get("episodes", [])] or [None] * len(logps), logps)
        typical = entropies.detach()[computed].mean()  # NaN if nothing was computed, which TRL leaves out of its logs
        entropies = torch.where(skipped, torch.where(known.isnan(), typical, known), entropies)
    return logps, entropies
