"""Sampling that every rank must join, as with sharded weights or vLLM, while their episodes differ in length."""

from collections.abc import Callable, Sequence

from vouchrl.core.errors import described
from vouchrl.train import ranks
from vouchrl.train.samplers.protocol import Request, Sample, Sampler


class Lockstep(Sampler):
    """Wraps a collective sampler. A rank that has nothing to sample goes on with the token `filler` until all end."""

    def __init__(self, sampler: Sampler, filler: int) -> None:
        self._sampler, self._filler = sampler, Request([filler], 0, 1)

    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        # One rank's limit may be applied to all.
        if not (longest := max(ranks.all_gather(max((request.limit for request in requests), default=0)))):
            return []
        requests = requests or [self._filler]
        try:
            samples = self._sampler.sample([Request(context, seed, longest) for context, seed, _ in requests])
        except Exception as error:
            raise ranks.OutOfStep(f"generation failed: {described(error)}") from error
        pairs = zip(samples, requests, strict=True)
        return [Sample(*(part[: request.limit] for part in vars(sample).values())) for sample, request in pairs]

    def run(self, play: Callable[[Sampler], None]) -> None:
        """Call `play` with this sampler. Whether it ends or fails, keep sampling for as long as another rank does."""
        in_step = True
        try:
            play(self)
        except (ranks.OutOfStep, KeyboardInterrupt):
            in_step = False
            raise
        finally:
            while in_step and self.sample([]):
                pass
