"""Noticing which values of a script's graders change during training, since a resume starts them afresh."""

import collections
from collections.abc import Callable
from typing import Any

from vouchrl.grading.bindings import bind
from vouchrl.runs.plans import value_name

DIGESTS_BEFORE_TRAINING = collections.defaultdict[tuple[str, str | None], set[str | None]](set)
"""For a bound name and its digest, the digests that it had before training changed it in this process.

A launch binds values as they are before training, so this is what lets the same process resume afterwards.
"""


class GraderState:
    """Gives `report` the names of the values of `code` that have changed since this object was made."""

    def __init__(self, code: Callable[[], dict[str, Any]], report: Callable[[list[str]], None]) -> None:
        self._code, self._report = code, report
        self._before, self._reported = self._digests(), set[str]()

    def at_checkpoint(self) -> None:
        """Look for changes now, since a kill would leave no later chance."""
        if not self._reported:  # a value such as a list of all completions takes ever longer to read
            self._changes()

    def close(self) -> None:
        for name, after in self._changes().items():
            before = self._before.get(name)
            DIGESTS_BEFORE_TRAINING[name, after] |= {before, *DIGESTS_BEFORE_TRAINING[name, before]}

    def _digests(self) -> dict[str, str]:
        return {value_name(name, key): d for name, one in self._code().items() for key, d in bind(one).digests.items()}

    def _changes(self) -> dict[str, str | None]:
        now = self._digests()
        changed = {name: now.get(name) for name, _ in self._before.items() ^ now.items()}
        if changed.keys() - self._reported:
            self._reported.update(changed)
            self._report(sorted(self._reported))
        return changed
