"""Replies that are written out in advance, in place of a model's."""

from types import SimpleNamespace

import tiny

from vouchrl import Episode
from vouchrl.core.seeds import derive_seed
from vouchrl.train.rollouts.chat import Chat
from vouchrl.train.rollouts.episodes import Rollouts
from vouchrl.train.rollouts.policy import ChatPolicy
from vouchrl.train.samplers.protocol import Sample

NO_LOGPROBS = "\n[fast_paths]\nsampler = false"


def played(environment, *replies, tasks=(0,), template=tiny.CHATML, before_turn=lambda: None):
    """An episode of each task, all of one group. Each gives `replies` in turn."""
    chat = Chat(tiny.tokenizer(template), [tiny.END], {})
    turns = {derive_seed(0, turn): [*chat.tokenizer.encode(text), tiny.END] for turn, text in enumerate(replies)}
    sampler = SimpleNamespace(sample=lambda asked: before_turn() or [Sample(list(turns[one.seed])) for one in asked])
    episodes = [Episode(0, 0, sample, 0, task) for sample, task in enumerate(tasks)]
    environment.play(episodes, ChatPolicy(chat, sampler, 400, 8000))
    for episode in episodes:
        episode.opening = chat.tokenizer.decode(episode.prompt_ids)
        episode.told = [message["content"] for message in episode.messages[1::2]]
    return episodes


def in_training(monkeypatch, *choices):
    """Have a run's episodes say one of `choices`, by their sample, at every turn. A random model calls no tool.

    Its tokens then do not follow from its seeds, so such a run can be regraded and not replayed. Its recipe has to end
    with `NO_LOGPROBS`.
    """

    def play(self, episodes, sampler):
        tokens = [[*self.chat.tokenizer.encode(text), tiny.END] for text in choices]
        said = {derive_seed(e.seed, turn): tokens[e.sample % len(tokens)] for e in episodes for turn in range(8)}
        fixed = SimpleNamespace(sample=lambda asked: [Sample(list(said[one.seed])) for one in asked])
        fixed.sample_each = lambda asked, add: add(dict(enumerate(fixed.sample(asked))))
        self.environment.play(episodes, ChatPolicy(self.chat, fixed, 400, self.context))

    monkeypatch.setattr(Rollouts, "play", play)
