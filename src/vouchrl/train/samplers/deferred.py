"""A sampler that is chosen once its first requests are known."""

from collections.abc import Callable, Sequence

from vouchrl.train.samplers.protocol import Request, Sample, Sampler


class Deferred(Sampler):
    def __init__(self, choose: Callable[[Sequence[Request]], Sampler]) -> None:
        self._choose = choose
        self._sampler: Sampler | None = None

    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        self._sampler = self._sampler or self._choose(requests)
        self.is_exact = self._sampler.is_exact
        return self._sampler.sample(requests)
