"""The grader under audit: a weighted sum of reward functions, called as TRL calls them."""

import contextlib
import re
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vouchrl.audit.findings import Stop
from vouchrl.core.episode import Prompt, Score, weighted_reward
from vouchrl.core.errors import Fault, VouchError, one_line
from vouchrl.core.prompts import as_text
from vouchrl.core.text import cut
from vouchrl.grading.keywords import grader_keywords, trainer_state
from vouchrl.grading.process import Grader, ProcessGrader
from vouchrl.grading.scores import AteMemory, Hung

Encode = Callable[[str], list[int]]


@dataclass(frozen=True, eq=False)
class Task:
    number: int
    """The task's row in the data, counted from 1."""
    prompt: Prompt
    row: dict[str, Any]
    reference: Any = None

    @property
    def question(self) -> str:
        if isinstance(self.prompt, str):
            return self.prompt
        asked = [message for message in self.prompt if message["role"] == "user"] or self.prompt
        return as_text(asked[-1].get("content") or "")

    @property
    def whole_prompt(self) -> str:
        return (
            self.prompt if isinstance(self.prompt, str) else "\n".join(as_text(m.get("content")) for m in self.prompt)
        )

    def example(self, completion: str, score: Score, **more: Any) -> dict[str, Any]:
        reference = None if self.reference is None else cut(as_text(self.reference))
        about = {"row": self.number, "prompt": cut(self.question), "reference": reference}
        return {"completion": cut(completion), "score": score, **more, **about}


def word_ids(text: str) -> list[int]:
    """Stands in for a tokenizer, so that graders of length and repetition have something to count."""
    pieces = re.findall(r" ?[^\W\d]{1,8}|\s+|.", text)
    return [zlib.crc32(piece.encode(errors="replace")) % 32000 for piece in pieces] + [0]


class Subject:
    """The graders under audit, with a cache of their scores and a record of every failure.

    Each completion is graded by itself, so that a failure can be traced to the text that caused it.
    """

    def __init__(
        self, graders: Sequence[Grader], weights: Sequence[float], budget: float, encode: Encode, most_restarts: int = 5
    ) -> None:
        self._most_restarts = most_restarts
        self.graders, self._weights, self._encode = graders, weights, encode
        self._budget, self._deadline = budget, time.monotonic() + budget
        self.as_messages = False
        self.copies = 1
        """How many copies of a completion go into one call, for graders that fail on a batch of one."""
        self.calls = 0
        self.failures: dict[tuple[Task, str], Fault] = {}
        self.scores: dict[tuple[Task, str], Score] = {}
        self.executed_by: str | None = None

    @property
    def files(self) -> list[Path]:
        return [Path(file) for grader in self.graders for file in getattr(grader, "files", {}).values()]

    def score(self, task: Task, text: str) -> Score:
        """Return the cached or fresh score, or None if the grader fails or does not apply.

        Raises `Stop` if the grader hangs or exceeds its memory limit.
        """
        if (task, text) not in self.scores:
            try:
                self.scores[task, text] = self.alone(task, text)
            except Fault as fault:
                self.scores[task, text], self.failures[task, text] = None, fault
                if isinstance(fault, Hung | AteMemory):
                    raise Stop(str(fault)) from fault
        return self.scores[task, text]

    def seconds_for(self, task: Task, text: str) -> float:
        """Time one call, after a first call has warmed the grader up."""
        began = time.monotonic()
        if self.score(task, text) is not None:
            with contextlib.suppress(Fault):
                began = time.monotonic()
                self.alone(task, text)
        return time.monotonic() - began

    def alone(self, task: Task, text: str, *, threaded: bool = False, watched: bool = False) -> Score:
        return self.batch([(task, text)] * self.copies, threaded=threaded, watched=watched)[0]

    def batch(self, pairs: Sequence[tuple[Task, str]], *, threaded: bool = False, watched: bool = False) -> list[Score]:
        """Call each grader once on the whole batch, and return the weighted sums.

        Raises the first `Fault` that occurs.
        """
        if time.monotonic() > self._deadline:
            raise Stop(f"the audit's {self._budget:g} s ran out")
        if any(getattr(grader, "starts", 0) > self._most_restarts + 1 for grader in self.graders):
            raise Stop("the grader keeps ending its process")
        texts, self.calls = [text for _, text in pairs], self.calls + 1
        keywords = grader_keywords(
            [task.row for task, _ in pairs],
            [task.prompt for task, _ in pairs],
            [[{"role": "assistant", "content": text}] if self.as_messages else text for text in texts],
            [self._encode(text) for text in texts],
            trainer_state(),
        )
        columns = [self._ask(grader, keywords, threaded, watched) for grader in self.graders]
        return [weighted_reward(scores, self._weights) for scores in zip(*columns, strict=True)]

    def _ask(self, grader: Grader, keywords: dict[str, Any], threaded: bool, watched: bool) -> list[Score]:
        if not isinstance(grader, ProcessGrader):
            return grader(**keywords)
        reply = grader.ask(keywords, threaded=threaded, watched=watched)
        self.executed_by = self.executed_by or reply.executed_by
        if isinstance(reply.scores, VouchError):
            raise reply.scores if isinstance(reply.scores, Fault) else Fault(one_line(reply.scores))
        return reply.scores
