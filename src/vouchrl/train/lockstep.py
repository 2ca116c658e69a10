"""Generation that every rank must join, as with sharded weights or vLLM, while their episodes differ in length."""

from collections.abc import Callable, Sequence

from vouchrl.core.errors import described
from vouchrl.train import ranks
from vouchrl.train.fast.sampler import Sample
from vouchrl.train.policy import Generate


def in_lockstep(play: Callable[[Generate], None], generate: Generate, filler: int) -> None:
    """A rank whose episodes have ended, or failed, goes on generating from the token `filler` until all have."""

    def join(contexts: Sequence[list[int]], seeds: Sequence[int], limits: Sequence[int]) -> list[Sample]:
        longest = max(ranks.everyones(max(limits, default=0)))  # one rank's limit may be applied to all
        if not longest:
            return []
        try:
            samples = generate(contexts or [[filler]], seeds or [0], [longest] * max(len(contexts), 1))
        except Exception as error:
            raise ranks.OutOfStep(f"generation failed: {described(error)}") from error
        return [Sample(s.tokens[:limit], s.logprobs[:limit]) for s, limit in zip(samples, limits or [1], strict=True)]

    try:
        play(join)
    except ranks.OutOfStep:
        raise
    except Exception:
        while join([], [], []):
            pass
        raise
    while join([], [], []):
        pass
