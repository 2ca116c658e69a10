"""The text by which runs are bound to vouchrl's own graders.

A run is bound to its graders' source. Ours may be corrected between releases, and a run has to resume all the same, so
a module of ours that has changed is bound by its text in the first release. That text is kept here and never edited.
"""

import functools
from pathlib import Path
from typing import Any


def first_source(module: str) -> Path | None:
    return next((file for file in Path(__file__).parent.glob("*.txt") if file.stem == module), None)


@functools.cache
def _first_names(module: str) -> dict[str, Any]:
    names: dict[str, Any] = {"__name__": module}
    if file := first_source(module):
        exec(compile(file.read_bytes(), file, "exec"), names)
    return names


def first_class(kind: type) -> type:
    """`kind` as the first release defined it, for its methods' source."""
    first: type = _first_names(kind.__module__).get(kind.__qualname__, kind)
    return first
