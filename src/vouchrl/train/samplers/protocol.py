"""What every sampler takes, gives and guarantees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol


class Request(NamedTuple):
    context: list[int]
    seed: int
    limit: int
    """The most tokens that may be added to the context."""


@dataclass
class Sample:
    """Sampled tokens. The other lists have an entry for each token, or are empty if the sampler has none."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    supports: list[list[int]] = field(default_factory=list)
    """The candidates that each token was drawn from, among which its log-probability is normalised."""


Ended = Callable[[dict[int, Sample]], None]
"""Takes the samples that have just ended, by the places of their requests."""


class Sampler(Protocol):
    """A sampler takes the model's weights when it is made, so the trainer makes a new one for each batch."""

    is_exact: bool = False
    """Whether each sample depends on its own request alone, and has the loss's log-probabilities."""
    is_collective: bool = False
    """Whether every rank has to call `sample` equally often."""

    def sample(self, requests: Sequence[Request]) -> list[Sample]: ...

    def sample_each(self, requests: Sequence[Request], ended: Ended) -> None:
        """The same samples, each handed over as early as this sampler can."""
        ended(dict(enumerate(self.sample(requests))))
