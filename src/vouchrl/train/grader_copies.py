"""Copies of a script's graders, which the watch can call without changing what training's own give."""

import functools
import random
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from vouchrl.core.episode import Score
from vouchrl.core.errors import InputError
from vouchrl.grading.bindings import Binding, bind
from vouchrl.grading.opening import GRADER_SECONDS
from vouchrl.grading.pool import GraderPool
from vouchrl.grading.process import Grader, ProcessGrader
from vouchrl.grading.scores import HeldLogs, checked_scores, guarded_attempt
from vouchrl.runs import layout
from vouchrl.runs.alarms import note_limit
from vouchrl.runs.plans import Plan, value_name


@contextmanager
def keeping_random_states(objects: Iterable[Any] = ()) -> Iterator[None]:
    """Restore the global random states after the block, and those of any generators among `objects`."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []))
        for one in objects:
            if isinstance(one, random.Random) and not isinstance(one, random.SystemRandom):
                stack.callback(one.setstate, one.getstate())
            elif isinstance(one, np.random.Generator):
                stack.callback(setattr, one.bit_generator, "state", one.bit_generator.state)
            elif isinstance(one, np.random.RandomState | torch.Generator):
                stack.callback(one.set_state, one.get_state())  # type: ignore[arg-type]
        yield


class _InProcess:
    """A grader that cannot be written out as a module, such as one that holds a client or a key."""

    reference: str | None = None

    def __init__(self, name: str, grader: Any, run: Path, plan: Plan) -> None:
        self.name, self._grader, self._run, self._bound = name, grader, run, plan["bound"]
        self.keywords, self.required = list[str](), list[str]()

    @functools.cached_property
    def _binding(self) -> Binding:
        """Taken after training's first call, which shows the values that a call changes."""
        return bind(self._grader)

    @functools.cached_property
    def has_state(self) -> bool:
        binding = self._binding
        has_iterator = any(isinstance(one, Iterator) for one in binding.opaque)
        now = {value_name(f"reward.{self.name}", key): sha256 for key, sha256 in binding.digests.items()}
        if has_state := bool(binding.state) or has_iterator or not now.items() <= self._bound.items():
            note_limit(self._run, f"the watch does not call {self.name}, since that would change the grader's state")
        return has_state

    def __call__(self, **keywords: Any) -> list[Score]:
        import asyncio

        if self.has_state:
            return [None] * len(keywords["completions"])
        with keeping_random_states(self._binding.opaque), guarded_attempt(self.name, keywords) as given:
            output = self._grader(**given | HeldLogs().hooks())
            output = asyncio.run(output) if asyncio.iscoroutine(output) else output
            return checked_scores(self.name, output, len(keywords["completions"]))


def copies_of(graders: Mapping[str, Any], run: Path, plan: Plan, stack: ExitStack) -> dict[str, Grader]:
    """Each runs in a process of its own if it can. Reward models are left out."""
    copies: dict[str, Grader] = {}
    for (name, grader), stored in zip(graders.items(), plan["env"]["graders"], strict=True):
        source: tuple[str, str] | None = None
        if isinstance(grader, ProcessGrader | GraderPool):
            source = grader.source, grader.name
        elif stored["file"]:  # Python would write beside the run's own copy
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            source = str(shutil.copy(run / layout.INPUTS / stored["file"], scratch)), stored["name"]
        try:
            if source is not None:
                process = ProcessGrader(*source, timeout=GRADER_SECONDS, retries=0, quiet=True)
                copies[name] = stack.enter_context(closing(process))
        except InputError:  # it may import a module that lies beside the script
            if isinstance(grader, ProcessGrader | GraderPool):
                raise
        if name not in copies and not isinstance(grader, nn.Module):
            copies[name] = _InProcess(name, grader, run, plan)
    return copies
