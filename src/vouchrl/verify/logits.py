"""A model's logits at the tokens that an episode sampled, a few at a time, from as few forward passes as will do."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vouchrl.core.episode import Episode
from vouchrl.train.fast import attention
from vouchrl.train.fast.linear import sampling_forwards, using
from vouchrl.train.fast.tree import Tree
from vouchrl.train.fast.tree_attention import TreeAttention
from vouchrl.train.models import bare, plain_logits
from vouchrl.train.trl.internals import patched

_MOST_LOGITS = 2**23


def _places(episode: Episode) -> list[int]:
    """Where in its prompt and completion each sampled token's logits come from."""
    return [len(episode.prompt_ids) + place - 1 for place, is_sampled in enumerate(episode.mask) if is_sampled]


def _context(episode: Episode) -> tuple[int, ...]:
    return tuple((episode.prompt_ids + episode.completion_ids)[: _places(episode)[-1] + 1])


class Logits:
    """`has_tree` says whether the model can attend over a prefix tree. `rows` episodes go through it at a time."""

    def __init__(self, model: Any, has_tree: bool, rows: int) -> None:
        self.model, self._has_tree, self._rows = bare(model), has_tree, rows
        self._hidden: dict[tuple[int, ...], tuple[Tensor, Any]] = {}
        self._output: Any = None
        if has_tree:
            attention.install(model)
            self._has_tree = self._calls_base_model()

    @torch.no_grad()
    def _calls_base_model(self) -> bool:
        """`_head` relies on that, and a few families go past their base model to its decoder."""
        calls = list[None]()
        with self.model.base_model.register_forward_hook(lambda *_: calls.append(None)):
            self.model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.model.device), use_cache=False)
        return bool(calls)

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Keep the hidden states of the block's passes over trees, so that `of` need not compute them again."""

        def keep(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
            if isinstance(over := kwargs.get("vouchrl_attention"), TreeAttention):
                hidden, self._output = output.last_hidden_state[0].detach(), type(output)
                self._hidden |= {tuple(over.tree.tokens[path].tolist()): (hidden, path) for path in over.tree.paths}

        with self.model.base_model.register_forward_hook(keep, with_kwargs=True):
            yield

    @torch.no_grad()
    def of(self, episodes: Sequence[Episode]) -> Iterator[tuple[slice, Tensor]]:
        """The logits at every sampled token of `episodes` in turn, in parts. What was kept is used up."""
        kept, self._hidden, first = self._hidden, {}, 0
        most = max(_MOST_LOGITS // self.model.config.get_text_config().vocab_size, 1)
        for start in range(0, len(episodes), self._rows):
            some = episodes[start : start + self._rows]
            if self._has_tree:
                found = kept | self._forward([e for e in some if _context(e) not in kept])
                states = [hidden[path[_places(e)]] for e in some for hidden, path in [found[_context(e)]]]
                parts: Any = map(self._head, torch.cat(states).split(most))
            else:
                parts = itertools.chain.from_iterable(self._plain(episode).split(most) for episode in some)
            for logits in parts:
                yield slice(first, first := first + len(logits)), logits.float()

    def _forward(self, episodes: Sequence[Episode]) -> dict[tuple[int, ...], tuple[Tensor, Any]]:
        if episodes:
            tree, device = Tree([list(_context(episode)) for episode in episodes]), self.model.device
            over = TreeAttention(tree, np.arange(len(tree)), device)
            with self.keeping(), using(sampling_forwards(self.model)):
                self.model.base_model(**attention.model_inputs(tree.tokens, tree.positions, over, device))
        found, self._hidden = self._hidden, {}
        return found

    def _head(self, hidden: Tensor) -> Tensor:
        """The model's own forward pass applies its head, since families scale and cap logits in their own ways."""
        with patched(self.model.base_model, forward=lambda *_, **__: self._output(last_hidden_state=hidden[None])):
            logits: Tensor = self.model(input_ids=hidden.new_zeros(1, 1, dtype=torch.long)).logits[0]
        return logits

    def _plain(self, episode: Episode) -> Tensor:
        sampled = [place for place, is_sampled in enumerate(episode.mask) if is_sampled]
        return plain_logits(self.model, episode.prompt_ids, episode.completion_ids[: sampled[-1] + 1])[sampled]
