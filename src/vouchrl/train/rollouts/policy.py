"""The policy that environments talk to: it keeps an episode's messages, tokens and mask in step."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from vouchrl.core.episode import Episode, Message, Prompt, Tool
from vouchrl.core.errors import InputError
from vouchrl.core.seeds import derive_seed
from vouchrl.train.rollouts.chat import Chat
from vouchrl.train.samplers.protocol import Request, Sample, Sampler

T = TypeVar("T")


class ChatPolicy:
    """Replies with at most `turn_tokens` a turn, in conversations of at most `context` tokens."""

    def __init__(self, chat: Chat, sampler: Sampler, turn_tokens: int, context: int) -> None:
        self._chat, self._sampler = chat, sampler
        self._turn_tokens, self._context = turn_tokens, context
        self._tools: list[Tool] | None = None
        self._last_prompt: tuple[Prompt, list[int]] = ("", [])

    def can_call_tools(self) -> bool:
        return self._chat.can_call_tools

    def begin(self, episode: Episode, prompt: Prompt, tools: list[Tool] | None = None) -> None:
        if (prompt, tools) != (self._last_prompt[0], self._tools):  # a group's episodes come one after another
            self._last_prompt, self._tools = (prompt, self._chat.encode_prompt(prompt, tools)), tools
        episode.prompt, episode.prompt_ids = prompt, list(self._last_prompt[1])
        episode.logprobs, episode.entropies, episode.supports = [], [], []
        if len(episode.prompt_ids) >= self._context:
            raise InputError(
                f"the prompt of task {episode.task} has {len(episode.prompt_ids)} tokens, "
                f"which leaves no room to reply in a context of {self._context}"
            )

    def reply(self, episodes: Sequence[Episode], replied: Callable[[Sequence[Episode]], None] | None = None) -> None:
        contexts = [episode.prompt_ids + episode.completion_ids for episode in episodes]
        requests = [
            Request(context, derive_seed(e.seed, len(e.actions)), min(self._turn_tokens, self._context - len(context)))
            for e, context in zip(episodes, contexts, strict=True)
        ]

        def add(samples: dict[int, Sample]) -> None:
            for place, sample in samples.items():
                self._add(episodes[place], contexts[place], sample)
            if replied is not None:
                replied([episodes[place] for place in samples])

        if replied is None:
            add(dict(enumerate(self._sampler.sample(requests))))
        else:
            self._sampler.sample_each(requests, add)

    def _add(self, episode: Episode, context: list[int], sample: Sample) -> None:
        as_message = not isinstance(episode.prompt, str)
        episode.messages.append(self._chat.decode_reply(sample.tokens, context, as_message, self._tools))
        episode.completion_ids += sample.tokens
        episode.mask += [1] * len(sample.tokens)
        episode.logprobs = _extended(episode.logprobs, sample.logprobs)
        episode.entropies = _extended(episode.entropies, sample.entropies)
        episode.supports = _extended(episode.supports, sample.supports)

    def observe(self, episode: Episode, message: Message) -> bool:
        tokens = self._chat.encode_answer(message, episode.completion_ids[-1] in self._chat.stop_ids)
        if len(episode.prompt_ids) + len(episode.completion_ids) + len(tokens) >= self._context:
            return False
        episode.messages.append(message)
        episode.completion_ids += tokens
        episode.mask += [0] * len(tokens)
        episode.logprobs = _extended(episode.logprobs, [0.0] * len(tokens))
        episode.entropies = _extended(episode.entropies, [0.0] * len(tokens))
        episode.supports = _extended(episode.supports, [[token] for token in tokens])
        return True


def _extended(values: list[T] | None, more: list[T]) -> list[T] | None:
    """An episode has log-probabilities, entropies or supports for all its tokens or for none of them."""
    return values + more if values is not None and more else None
