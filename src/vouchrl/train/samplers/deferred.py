"""A sampler that is chosen once its first requests are known."""

from collections.abc import Callable, Sequence

from vouchrl.train.samplers.protocol import Ended, Request, Sample, Sampler


class Deferred(Sampler):
    def __init__(self, choose: Callable[[Sequence[Request]], Sampler]) -> None:
        self._choose = choose
        self._sampler: Sampler | None = None

    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        return self._for(requests).sample(requests)

    def sample_each(self, requests: Sequence[Request], ended: Ended) -> None:
        self._for(requests).sample_each(requests, ended)

    def _for(self, requests: Sequence[Request]) -> Sampler:
        self._sampler = self._sampler or self._choose(requests)
        self.is_exact = self._sampler.is_exact
        return self._sampler
