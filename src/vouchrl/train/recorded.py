"""Playing a ledger's episodes again, with their sampled tokens standing in for the model."""

import itertools
import math
from collections.abc import Iterator, Sequence

from vouchrl.core.episode import Environment, Episode, Score
from vouchrl.core.seeds import derive_seed
from vouchrl.runs.ledger import Row
from vouchrl.train.chat import Chat
from vouchrl.train.fast.sampler import Sample
from vouchrl.train.policy import ChatPolicy


def played_again(environment: Environment, chat: Chat, rows: Sequence[Row], context: int) -> list[Episode]:
    replies: dict[int, list[int]] = {}
    for row in rows:
        runs = itertools.groupby(zip(row["completion_ids"], row["mask"], strict=True), key=lambda pair: pair[1])
        turns = [[token for token, _ in run] for sampled, run in runs if sampled]
        replies |= {derive_seed(row["seed"], turn): tokens for turn, tokens in enumerate(turns)}

    def generate(contexts: Sequence[list[int]], seeds: Sequence[int], limits: Sequence[int]) -> list[Sample]:
        # An episode that goes on past its recorded turns gets empty replies, and so ends up different.
        return [Sample(list(replies.get(seed, chat.stop_ids[:1]))) for seed in seeds]

    episodes = [Episode(row["batch"], row["group"], row["sample"], row["seed"], row["task"]) for row in rows]
    for episode, row in zip(episodes, rows, strict=True):
        episode.scenario = row["reset"].get("scenario_id")
    environment.play(episodes, ChatPolicy(chat, generate, context, context))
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
            if row[part] != getattr(episode, part):
                yield f"episode {row['id']} plays out with other {part} than the ledger has"
                break
