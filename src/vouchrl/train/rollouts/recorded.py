"""Playing a ledger's episodes again, with their sampled tokens standing in for the model."""

import itertools
import math
from collections.abc import Iterator, Sequence

from vouchrl.core.episode import Environment, Episode, Score
from vouchrl.core.secrets import BLANK
from vouchrl.core.seeds import derive_seed
from vouchrl.evidence.canonical import plain
from vouchrl.runs.ledger import Row, recorded_episode
from vouchrl.train.rollouts.chat import Chat
from vouchrl.train.rollouts.policy import ChatPolicy
from vouchrl.train.samplers.protocol import Request, Sample, Sampler


class FixedReplies(Sampler):
    """Stands in for a model. A request gets the tokens that `replies` has for its seed, or else `default`."""

    def __init__(self, replies: dict[int, list[int]], default: list[int]) -> None:
        self._replies, self._default = replies, default

    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        return [Sample(list(self._replies.get(request.seed, self._default))) for request in requests]


def turns_of(episode: Episode) -> list[range]:
    """The places in the completion of each of the policy's turns."""
    runs = (
        list(run) for sampled, run in itertools.groupby(range(len(episode.mask)), episode.mask.__getitem__) if sampled
    )
    return [range(run[0], run[-1] + 1) for run in runs]


def restarted(episodes: Sequence[Episode], chat: Chat, context: int) -> ChatPolicy:
    """Restart `episodes`, and return a policy that replies as they were replied to."""
    replies = dict[int, list[int]]()
    for episode in episodes:
        for turn, places in enumerate(turns_of(episode)):
            replies[derive_seed(episode.seed, turn)] = episode.completion_ids[places.start : places.stop]
        episode.restart()
    # An episode that goes on past its recorded turns gets empty replies, and so ends up different.
    return ChatPolicy(chat, FixedReplies(replies, chat.stop_ids[:1]), context, context)


def played_again(
    environment: Environment, chat: Chat, rows: Sequence[Row], context: int, held_out: bool = False
) -> list[Episode]:
    episodes = [recorded_episode(row, held_out) for row in rows]
    environment.play(episodes, restarted(episodes, chat, context))
    return episodes


def same_score(first: Score, second: Score) -> bool:
    if first is None or second is None:
        return first is second
    return math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-6)  # a script's scores are kept in float32


def mismatches(rows: Sequence[Row], episodes: Sequence[Episode]) -> Iterator[tuple[str, str]]:
    """How `episodes` differ from the ledger's `rows`, each with the claim that it refutes: "text" or "rewards"."""
    for row, episode in zip(rows, episodes, strict=True):
        parts = ("prompt", "prompt_ids", "completion_ids", "mask", "actions", "messages", "end")
        if part := next((part for part in parts if row.get(part) != plain(getattr(episode, part))), None):
            yield "text", f"episode {row['id']} plays out with other {part} than the ledger has"
        elif episode.held_out and row["reset"] != plain(episode.reset) and BLANK not in str(row["reset"]):
            yield "text", f"episode {row['id']} was reset with other arguments than the plan's"
        for name, score in episode.scores.items():
            if not same_score(row["scores"][name], score):
                yield "rewards", f"episode {row['id']} has {row['scores'][name]} for {name}, but earns {score}"
