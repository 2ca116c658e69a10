"""An episode, and the two parties that fill it in: an environment and a policy."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

Message = dict[str, Any]
Prompt = str | list[Message]
Tool = dict[str, Any]
End = Literal["done", "max_turns", "context", "refused", "reply"]
Overlap = Literal["auto", "replies", "groups", "off"]
"""What an environment may score or answer while other replies are still being sampled."""
Score = float | None
"""A number, or None for "not applicable". A fault is an exception, never a score."""


def weighted_reward(scores: Iterable[Score], weights: Sequence[float] | None) -> Score:
    """The weighted sum of the scores that apply, or None if none does. Without `weights`, each counts once."""
    scores = list(scores)
    pairs = zip(scores, weights or [1.0] * len(scores), strict=True)
    terms = [score * weight for score, weight in pairs if score is not None]
    return sum(terms) if terms else None


@dataclass
class Episode:
    """One sample of one task, from prompt to score."""

    batch: int
    """The number of the generation batch, counted from 0."""
    group: int
    sample: int
    seed: int
    """The seed of its sampling."""
    task: int | None = None
    """A row of the data, or the seed that the server is reset with."""
    held_out: bool = False
    scenario: str | None = None
    """What a curriculum chose for its group."""

    reset: dict[str, Any] = field(default_factory=dict)
    prompt: Prompt = ""
    messages: list[Message] = field(default_factory=list)
    """What followed the prompt: the policy's replies and the environment's answers."""

    prompt_ids: list[int] = field(default_factory=list)
    completion_ids: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    """For each completion token, 1 if the policy sampled it and 0 if the environment wrote it."""
    logprobs: list[float] | None = None
    """The sampler's, for each completion token (0 where masked), if it gave any."""
    entropies: list[float] | None = None

    actions: list[dict[str, Any] | None] = field(default_factory=list)
    """For each turn but a final reply, the action sent to the server, or None where the reply was not one."""
    scores: dict[str, Score] = field(default_factory=dict)
    end: End = "done"
    advantage: float | None = None
    columns: dict[str, Any] | None = None
    """What a script's graders were given beside it, where that differs from the episode before."""
    supports: list[list[int]] | None = None
    """For each completion token, the candidates that it was drawn from, if the sampler gave its sampling masks."""

    @property
    def id(self) -> str:
        return f"{self.batch}/{self.group}/{self.sample}"

    @property
    def answer(self) -> str:
        """All that the policy said, for telling whether two episodes gave the same answer."""
        replies = [message for message in self.messages if message.get("role") == "assistant"]
        return " | ".join(str(reply.get("tool_calls") or reply.get("content", "")).strip() for reply in replies)

    def reward(self, weights: Sequence[float] | None) -> Score:
        return weighted_reward(self.scores.values(), weights)

    def restart(self) -> None:
        """Forget all that was played, so that the episode can be played again from its seeds."""
        place = (self.batch, self.group, self.sample, self.seed, self.task, self.held_out, self.scenario)
        vars(self).update(vars(Episode(*place)))


class Policy(Protocol):
    """Turns messages into tokens and back, and keeps both on the episode."""

    def can_call_tools(self) -> bool: ...

    def begin(self, episode: Episode, prompt: Prompt, tools: list[Tool] | None = None) -> None: ...

    def reply(self, episodes: Sequence[Episode], replied: Callable[[Sequence[Episode]], None] | None = None) -> None:
        """Add one assistant message to each episode. `replied` is given each episode as soon as it has its message."""

    def observe(self, episode: Episode, message: Message) -> bool:
        """Add the environment's message, unless that would leave no room to reply."""


class Environment(Protocol):
    """Poses tasks and scores what a policy does with them."""

    reward_names: list[str]
    conversational: bool
    """Whether prompts are messages, as opposed to text to continue."""
    training_tasks: int | None
    """How many training tasks there are, or None where each seed is a task."""
    held_out_tasks: int
    scenarios: Sequence[str] = ()
    """The scenarios of its curriculum, easiest first. An episode's first score decides when the next unlocks."""
    overlap: Overlap = "off"

    def constant_answers(self) -> list[str]:
        """Replies worth trying on every task alike, as a floor for what learning has to beat."""

    def set_trainer_state(self, state: Any, log_hooks: Mapping[str, Any]) -> None:
        """Take the trainer's state and its logging functions, for any grader that asks for them."""
        return

    def play(self, episodes: Sequence[Episode], policy: Policy) -> None:
        """Play every episode to its end and score it, or raise `Fault`."""

    def settle_groups(self, episodes: Sequence[Episode], all_gather: Callable[[Any], list[Any]]) -> None:
        """Finish any score that depends on the rest of its group. Every rank calls it, since a group may span ranks."""
        return
