"""The part of a plan that describes the data, the graders and the environment."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vouchrl.core.python_secrets import scrubbed_source
from vouchrl.evidence.canonical import digest
from vouchrl.grading.bindings import is_state
from vouchrl.grading.first_release import first_source
from vouchrl.runs.events import last_event
from vouchrl.runs.plans import Plan, read_plan, split_name

log = logging.getLogger(__name__)


@dataclasses.dataclass
class TaskBinding:
    """What a run is trained on and graded by. A resume must keep what is `bound`, and may change what is `recorded`."""

    bound: dict[str, Any]
    recorded: dict[str, Any]
    inputs: dict[str, bytes]
    """Files for the run's `inputs` folder."""
    env: dict[str, Any]
    """The plan's `env`, with all that is needed to grade again."""
    state: dict[str, frozenset[str]] = dataclasses.field(default_factory=dict)
    """For each of a script's graders, the names that it declares to be its state."""
    earlier: dict[str, set[str | None]] = dataclasses.field(default_factory=dict)
    """For a bound name, what it was before training changed it in this process."""
    format_1: dict[str, str | None] = dataclasses.field(default_factory=dict)
    """The graders' digests as a plan of format 1 has them, or None for one that cannot be compared."""
    unbound_in_format_1: list[str] = dataclasses.field(default_factory=list)
    changed_by: list[str] = dataclasses.field(default_factory=list)
    """What comes between a script's bound data and its batches, such as a stream's own order."""

    def warn_of_unbound(self, run: Path) -> None:
        """On resuming, name the graders' values that may differ from those of an unbroken run."""
        if self.unbound_in_format_1 and read_plan(run)["format"] == 1:
            names = ", ".join(self.unbound_in_format_1)
            log.warning("the release that began this run did not bind %s, so a change to that goes unnoticed", names)
        noted = last_event(run, "grader_state").get("names", [])
        fresh = [name for name in noted if name in self.bound and not self.earlier.get(name)]
        if fresh:
            log.warning(
                "training changed %s, which no checkpoint holds; it starts again as at launch", ", ".join(fresh)
            )

    def comparable_with(self, old: Plan, bound: dict[str, Any]) -> dict[str, Any]:
        """This launch's `bound`, to be compared with that of the run which it is to resume."""
        then = old["bound"]
        if (
            old["format"] < 3
        ):  # it has `args.temperature`, which TRL ignores once built; `model.generation` is bound too
            bound = bound | {"grpo.temperature": then["grpo.temperature"]}
        if old["format"] == 1:
            whole = {name: value for name, value in bound.items() if not split_name(name)[1]}
            return whole | {name: value or then.get(name) for name, value in self.format_1.items()}

        def may_differ(name: str) -> bool:
            grader, value = split_name(name)
            return is_state(value, self.state.get(grader, ())) or any(
                then.get(name) == one for one in self.earlier.get(name, ())
            )

        return bound | {name: then.get(name) for name in {**then, **bound} if may_differ(name)}


def source_texts(files: Mapping[str, str]) -> dict[str, str]:
    """The text of each of a grader's files, which are given as paths by their relative names."""
    paths = {name: first_source(name) or Path(path) for name, path in files.items()}
    texts = {name: path.read_bytes().decode("utf-8-sig", errors="replace") for name, path in paths.items()}
    return {name: text.replace("\r\n", "\n") for name, text in texts.items()}


def sources_digest(texts: dict[str, str], secrets: list[str | None]) -> str:
    """The digest of a grader's files without their secrets, so that a run can go on with a new key."""
    return digest(sorted(scrubbed_source(text, secrets) for text in texts.values()))
