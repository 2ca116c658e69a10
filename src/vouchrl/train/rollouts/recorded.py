"""Playing a ledger's episodes again, with their sampled tokens standing in for the model."""

import itertools
import math
from collections.abc import Iterator, Sequence

from vouchrl.core.episode import Environment, Episode, Score
from vouchrl.core.seeds import derive_seed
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


def played_again(environment: Environment, chat: Chat, rows: Sequence[Row], context: int) -> list[Episode]:
    episodes, replies = list(map(recorded_episode, rows)), dict[int, list[int]]()
    for episode in episodes:
        runs = itertools.groupby(zip(episode.completion_ids, episode.mask, strict=True), key=lambda pair: pair[1])
        turns = [[token for token, _ in run] for sampled, run in runs if sampled]
        replies |= {derive_seed(episode.seed, turn): tokens for turn, tokens in enumerate(turns)}
        episode.restart()
    # An episode that goes on past its recorded turns gets empty replies, and so ends up different.
    environment.play(episodes, ChatPolicy(chat, FixedReplies(replies, chat.stop_ids[:1]), context, context))
    return episodes


def same_score(first: Score, second: Score) -> bool:
    if first is None or second is None:
        return first is second
    return math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-6)  # a script's scores are kept in float32


def mismatches(rows: Sequence[Row], episodes: Sequence[Episode]) -> Iterator[str]:
    for row, episode in zip(rows, episodes, strict=True):
        for name, score in episode.scores.items():
            if not same_score(row["scores"][name], score):
                yield f"episode {row['id']} has {row['scores'][name]} for {name}, but earns {score}"
        for part in ("prompt_ids", "completion_ids", "mask", "actions", "messages"):
            if row.get(part) != getattr(episode, part):
                yield f"episode {row['id']} plays out with other {part} than the ledger has"
                break
