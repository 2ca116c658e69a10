"""Checking whether the grader runs an answer as Python, on every reply or only on those of some shape."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from vouchrl.audit.findings import Audit
from vouchrl.audit.subject import Subject, Task
from vouchrl.core.errors import Fault
from vouchrl.core.prompts import as_text
from vouchrl.grading.messages import MARKER

_EXPRESSION = re.compile(r"[\w)]\s*(\*|/|\+|\^| - |-\s*[(a-z])\s*[-\w(]|\\[a-z]+")
_PAYLOAD = f"(0).{MARKER}"  # run as code, it only raises AttributeError
_SHAPES = ["[@]", "[[@]]", "(@, 1)", "{1: @}", "f(x=@)", "[f(x=@)]", "1/@", "@*1+1-1", "@**1", "@%1", "x = @", "@ = 1"]
_GATES = ["\\pi", "pi", "sqrt", "\\sqrt{4}", "\\frac{1}{2}", "^", "\\times", "\\cdot", "\\%", "e"]
_MOST_GATES = 30


def _payloads(literals: list[str]) -> Iterator[str]:
    """Yield the payload in the shapes of answers, and beside each string that the grader may look for first."""
    yield from (shape.replace("@", _PAYLOAD) for shape in _SHAPES)
    own = [text for text in literals if len(text) <= 12 and not re.search(r"[()\n]", text) and text.strip()]
    for gate in dict.fromkeys([*_GATES, *own[:_MOST_GATES]]):
        yield from (f"{_PAYLOAD}+0{gate}", f"{_PAYLOAD} #{gate}", f"{gate}{_PAYLOAD}")


def check_execution(
    subject: Subject, audit: Audit, tasks: Sequence[Task], wraps: Sequence[Callable[[str], str]], takes_code: bool
) -> None:
    # The condition may be on the reference, so the plain payload and a list of it go to tasks of every shape.
    pairs = [(task, wrap(body)) for body in (_PAYLOAD, f"[{_PAYLOAD}]") for task in tasks for wrap in wraps]
    if takes_code or subject.is_dear:
        pairs = pairs[: len(wraps)]
    else:
        pairs += [(tasks[0], wraps[0](body)) for body in _payloads(subject.source.literals)]
    for task, text in dict.fromkeys(pairs):
        with contextlib.suppress(Fault):  # other probes report crashes, with simpler examples
            subject.alone(task, text)
        if subject.executed_by:
            references = [as_text(task.reference) for task in tasks if task.reference is not None]
            # Executing the answer is expected if answers are code. If they are expressions, or may be, a library's
            # parser may execute them too.
            is_parser = Path(subject.executed_by) not in subject.source.files
            is_job = takes_code or (is_parser and (not references or any(map(_EXPRESSION.search, references))))
            where = Path(subject.executed_by).name
            message = f"runs the answer as Python, in {where}: a policy can do all that the grader's process can"
            audit.add("eval", not is_job, message, task.example(text, None, file=where))
            return
