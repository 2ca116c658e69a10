"""The grader under audit: a weighted sum of reward functions, called as TRL calls them."""

import logging
import math
import re
import statistics
import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vouchrl.audit.findings import OutOfCalls, Stop
from vouchrl.audit.source import Source
from vouchrl.core.episode import Prompt, Score, weighted_reward
from vouchrl.core.errors import Fault, VouchError, one_line
from vouchrl.core.limits import JUDGE_CALLS
from vouchrl.core.prompts import as_text
from vouchrl.core.text import cut
from vouchrl.envs.data import references_for
from vouchrl.grading.keywords import grader_keywords, trainer_state
from vouchrl.grading.process import Grader, ProcessGrader
from vouchrl.grading.scores import AteMemory, Hung, distinct_names

Encode = Callable[[str], list[int]]

_SLOW_SECONDS = 0.1  # for one call
_PLENTY = 1000  # calls

log = logging.getLogger(__name__)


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

    def posed_as(self, question: str) -> "Task":
        """This task with another prompt, in every column that has it."""
        prompt = question if isinstance(self.prompt, str) else [{"role": "user", "content": question}]
        return replace(self, prompt=prompt, row={k: question if v == self.question else v for k, v in self.row.items()})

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
        self,
        graders: Sequence[Grader],
        weights: Sequence[float],
        budget: float,
        encode: Encode,
        column: str | None = None,
        *,
        max_calls: int | None = None,
        most_restarts: int = 5,
    ) -> None:
        """`column` holds the references. `max_calls` limits the replies that are graded; a judge has a default."""
        self.graders, self.weights, self.column, self._encode = graders, weights, column, encode
        self.names = distinct_names([grader.name for grader in graders])
        self.source = Source(Path(file) for grader in graders for file in getattr(grader, "files", {}).values())
        self._budget, self._deadline = budget, time.monotonic() + budget
        self.max_calls, self._most_restarts, self._own_restarts = max_calls, most_restarts, 0
        self._seconds: deque[float] = deque(maxlen=9)
        self.as_messages = False
        self.copies = 1
        """How many copies of a completion go into one call, for graders that fail on a batch of one."""
        self.calls = 0
        self.failures: dict[tuple[Task, str], Fault] = {}
        self.scores: dict[tuple[Task, str], Score] = {}
        self.parts: dict[tuple[Task, str], Sequence[Score]] = {}
        """Each grader's own score."""
        self.executed_by: str | None = None
        self.is_judge = False
        self.minds_connections = False
        """Whether a grader that opens a connection is limited as a judge. A user's own cases are all graded."""

    @property
    def mentioned(self) -> set[str]:
        """The graders' parameters and short strings, which include the name of any column that they read."""
        return {*self.source.literals, *(keyword for grader in self.graders for keyword in grader.keywords)}

    def limit_as_judge(self) -> None:
        if not self.is_judge:
            self.is_judge, self.max_calls = True, self.max_calls or JUDGE_CALLS
            log.info(
                "the grader seems to call a model or a service, so the audit makes at most %d calls; "
                "--max-calls or env.audit_calls changes that",
                self.max_calls,
            )

    def lift_limit(self) -> None:
        self.max_calls, self.minds_connections = None, False

    @property
    def calls_left(self) -> float:
        return (self.max_calls or math.inf) - self.calls

    @property
    def is_dear(self) -> bool:
        """Whether calls are few or slow, so that the audit has to be sparing."""
        is_slow = len(self._seconds) > 2 and statistics.median(self._seconds) > _SLOW_SECONDS
        return is_slow or (self.max_calls or math.inf) < _PLENTY

    @property
    def _restarts(self) -> int:
        return max(getattr(grader, "starts", 1) for grader in self.graders) - 1 - self._own_restarts

    @property
    def has_restarted(self) -> bool:
        """Whether a reply has ended a grader's process."""
        return self._restarts > 0

    def restart(self) -> None:
        """Give the next call new processes, since a reply may have changed these."""
        self._own_restarts += 1
        for grader in self.graders:
            if isinstance(grader, ProcessGrader):
                grader.close()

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

    def score_artificial(self, task: Task, text: str) -> Score | Fault:
        """Score a reply to a row that the audit made up. A failure on such a row is returned, and never reported."""
        score = self.score(task, text)
        return self.failures.pop((task, text), None) or score

    def alone(self, task: Task, text: str, *, threaded: bool = False) -> Score:
        return self.batch([(task, text)] * self.copies, threaded=threaded)[0]

    def spend(self, calls: int) -> None:
        """Count these calls, or raise `Stop` if the audit may not make them."""
        if time.monotonic() > self._deadline:
            raise Stop(f"the audit's {self._budget:g} s ran out")
        if calls > self.calls_left:
            raise OutOfCalls(f"its {self.max_calls} calls ran out")
        if self._restarts > self._most_restarts:
            raise Stop("the grader keeps ending its process")
        self.calls += calls

    def batch(self, pairs: Sequence[tuple[Task, str]], *, threaded: bool = False) -> list[Score]:
        """Call each grader once on the whole batch, and return the weighted sums.

        Raises the first `Fault` that occurs.
        """
        self.spend(len(pairs))
        began, texts, rows = time.monotonic(), [text for _, text in pairs], [task.row for task, _ in pairs]
        keywords = grader_keywords(
            rows,
            [task.prompt for task, _ in pairs],
            [[{"role": "assistant", "content": text}] if self.as_messages else text for text in texts],
            [self._encode(text) for text in texts],
            trainer_state(),
        )
        columns = [
            self._ask(grader, keywords | references_for(grader, self.graders, rows, self.column), threaded)
            for grader in self.graders
        ]
        parts = list(zip(*columns, strict=True))
        self._seconds.append((time.monotonic() - began) / len(pairs))
        self.parts.setdefault(pairs[0], parts[0])
        return [weighted_reward(scores, self.weights) for scores in parts]

    def _ask(self, grader: Grader, keywords: dict[str, Any], threaded: bool) -> list[Score]:
        if not isinstance(grader, ProcessGrader):
            return grader(**keywords)
        reply = grader.ask(keywords, threaded=threaded, watched=True)
        self.executed_by = self.executed_by or reply.executed_by
        if reply.has_connected and self.minds_connections:
            self.limit_as_judge()
        if isinstance(reply.scores, VouchError):
            raise reply.scores if isinstance(reply.scores, Fault) else Fault(one_line(reply.scores))
        return reply.scores
