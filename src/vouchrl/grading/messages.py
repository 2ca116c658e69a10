"""What passes between a grader's process and its parent."""

from typing import Any, NamedTuple

from vouchrl.core.episode import Score
from vouchrl.core.errors import VouchError
from vouchrl.grading.scores import HeldLogs

MARKER = "vouchrl_marker"
"""A name to put in a completion, to see whether the grader runs that completion as code."""


class Request(NamedTuple):
    id: str
    keywords: dict[str, Any]
    threaded: bool = False
    """Whether to call it off the main thread."""
    watched: bool = False
    """Whether to watch for `MARKER`, and for connections."""


class Reply(NamedTuple):
    request_id: str
    process_id: int
    """With `request_id`, this lets the parent reject scores that are for another batch or come from a forked child."""
    scores: list[Score] | VouchError
    logs: HeldLogs
    executed_by: str | None = None
    """The file that passed `MARKER` to `eval` or `exec`."""
    has_connected: bool = False
    """Whether the grader has opened a network connection, as a model judge does."""
