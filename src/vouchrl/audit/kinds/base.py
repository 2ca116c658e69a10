"""What a kind of reply tells the audit."""

from collections.abc import Callable

from vouchrl.audit.checks.recorder import Bench

Checks = dict[str, Callable[[], None]]
"""Checks by the name under which a result lists them, in the order in which they run."""


class Kind:
    """A kind of reply that graders take. To add one, subclass this in a file of its own and list it in `KINDS`."""

    name: str

    def __init__(self, bench: Bench) -> None:
        self.bench, self.scale = bench, bench.scale

    def fits(self) -> bool:
        """Whether the grader takes replies of this kind."""
        raise NotImplementedError

    def first_checks(self) -> Checks:
        """The few checks that are likeliest to find a fault. They run before all others."""
        return {}

    def checks(self) -> Checks:
        """The other checks that wrong replies are refused."""
        return {}

    def good_checks(self) -> Checks:
        """The checks that right replies are paid."""
        return {}

    def last_checks(self) -> Checks:
        """Checks that may leave the grader's process unfit for others."""
        return {}
