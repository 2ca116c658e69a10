"""Copies of a script's graders, which the watch can call without changing what training's own give."""

import functools
import logging
import random
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from vouchrl.core.episode import Score
from vouchrl.grading.bindings import bind
from vouchrl.grading.opening import GRADER_SECONDS
from vouchrl.grading.pool import GraderPool
from vouchrl.grading.process import Grader, ProcessGrader
from vouchrl.grading.scores import HeldLogs, checked_scores, guarded_attempt
from vouchrl.runs import layout
from vouchrl.runs.plans import Plan, value_name

log = logging.getLogger(__name__)


@contextmanager
def keeping_random_states() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class _InProcess:
    """A grader that cannot be written out as a module, such as one that holds a client or a key."""

    reference: str | None = None

    def __init__(self, name: str, grader: Any, plan: Plan) -> None:
        self.name, self._grader, self._bound = name, grader, plan["bound"]
        self.keywords, self.required = list[str](), list[str]()

    @functools.cached_property
    def has_state(self) -> bool:
        binding = bind(self._grader)
        now = {value_name(f"reward.{self.name}", key): sha256 for key, sha256 in binding.digests.items()}
        if has_state := bool(binding.state) or not now.items() <= self._bound.items():
            log.warning("the watch does not call %s, since that would change the grader's state", self.name)
        return has_state

    def __call__(self, **keywords: Any) -> list[Score]:
        import asyncio

        if self.has_state:
            return [None] * len(keywords["completions"])
        with keeping_random_states(), guarded_attempt(self.name, keywords) as given:
            output = self._grader(**given | HeldLogs().hooks())
            output = asyncio.run(output) if asyncio.iscoroutine(output) else output
            return checked_scores(self.name, output, len(keywords["completions"]))


def copies_of(graders: Mapping[str, Any], run: Path, plan: Plan, stack: ExitStack) -> dict[str, Grader]:
    """Each runs in a process of its own if it can. Reward models are left out."""
    copies: dict[str, Grader] = {}
    for (name, grader), stored in zip(graders.items(), plan["env"]["graders"], strict=True):
        if isinstance(grader, ProcessGrader | GraderPool):
            source = grader.source, grader.name
        elif stored["file"]:  # Python would write beside the run's own copy
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            source = str(shutil.copy(run / layout.INPUTS / stored["file"], scratch)), stored["name"]
        else:
            copies |= {} if isinstance(grader, nn.Module) else {name: _InProcess(name, grader, plan)}
            continue
        process = ProcessGrader(*source, timeout=GRADER_SECONDS, retries=0, quiet=True)
        copies[name] = stack.enter_context(closing(process))
    return copies
