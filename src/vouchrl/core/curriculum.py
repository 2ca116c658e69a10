"""Scenarios that unlock one after another."""

import statistics
from dataclasses import dataclass, field

WINDOW = 32
UNLOCK_AT = 0.6


@dataclass
class Curriculum:
    """The next scenario unlocks when the last `WINDOW` returns on the current one average at least `UNLOCK_AT`."""

    scenarios: list[str]
    level: int = 0
    returns: list[float] = field(default_factory=list)

    @property
    def current(self) -> str:
        return self.scenarios[self.level]

    def add(self, scenario: str, total: float) -> None:
        if scenario != self.current or self.level == len(self.scenarios) - 1:
            return
        self.returns = [*self.returns, total][-WINDOW:]
        if len(self.returns) == WINDOW and statistics.fmean(self.returns) >= UNLOCK_AT:
            self.level, self.returns = self.level + 1, []
