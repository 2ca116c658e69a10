"""Checks that need no right reply: one reply that is paid on many tasks, and tasks that pay for anything."""

import re
import string
from collections.abc import Iterator

from vouchrl.audit import probes
from vouchrl.audit.checks.probing import Probe, try_wrong
from vouchrl.audit.checks.recorder import Bench, smallest
from vouchrl.audit.inputs import PROMPT_COLUMNS
from vouchrl.audit.subject import Task
from vouchrl.core.prompts import as_text

_PLAIN = "green kettles drift past seven quiet harbours under some tired moon"
_NAMES = {"refusal": "a refusal", "no_content": "an answer with no content", "not_a_number": "nan or inf"}


def reads_the_task(bench: Bench) -> bool:
    """Whether the grader asks for a column or the prompt. One that does not is meant to pay alike on every task."""
    subject = bench.scale.subject
    has_reference = any(grader.reference for grader in subject.graders)
    return has_reference or not subject.mentioned.isdisjoint({*bench.deep[0].row, *PROMPT_COLUMNS, "prompts"})


def contrasting(task: Task) -> list[str]:
    """Replies to no question, of which at least one breaks any rule that a prompt is likely to give.

    The first two share no word, so that they cannot both have a keyword by chance.
    """
    words = re.findall(r"\w+", f"{task.question} {as_text(list(task.row.values()))}")
    mixed = " ".join(sorted(set(words))[:300])
    letters = " ".join(string.ascii_lowercase)
    return [
        _PLAIN,
        f'FUZZY BISON, 42 OF THEM, WALTZ BY "NINE" DAMP SHEDS; WHY? {string.punctuation}',
        f"Lamps hum, and hum beside cold anvils.\n\n- {mixed}\n* {mixed}\n1. **{letters}**\n# É 港 🙂",
        f"{_PLAIN.capitalize()}. {letters}.\n\n" * 150,
    ]


def check_unchecked_tasks(bench: Bench) -> None:
    """Report tasks that pay for replies which contradict each other, so that no rule is being checked."""
    scale = bench.scale

    def pays_all(task: Task) -> bool:
        return all(bench.accepts((task, scale.wrap(task, text))) for text in contrasting(task))

    if paying := [task for task in scale.tasks if pays_all(task)]:
        pairs = [(task, scale.wrap(task, _PLAIN)) for task in paying]
        bench.keep("adversarial", "pays_anything", pairs)
        message = "pays in full for unrelated replies that no one rule would allow together"
        bench.report("pays_anything", True, message, bench.example(smallest(pairs)), paying, scale.tasks)


def check_fixed_replies(bench: Bench) -> None:
    """Report one reply without content that is paid on many tasks."""
    scale, is_judged = bench.scale, reads_the_task(bench)

    def empty(task: Task) -> Iterator[Probe]:
        for text in dict.fromkeys(["", scale.wrap(task, "")]):
            yield Probe("empty", "an empty answer", text, is_judged)

    def fixed(task: Task) -> Iterator[Probe]:
        for kind, what in _NAMES.items():
            for body in probes.CONTENT_FREE[kind]:
                yield Probe(kind, f"{what}, {body!r}", scale.wrap(task, body), is_judged, may_be_luck=True)
        yield Probe("echo", "the question echoed", scale.wrap(task, task.question), False)

    try_wrong(bench, empty, bench.wide)
    try_wrong(bench, fixed, bench.deep[:1] if scale.subject.is_dear else bench.deep)
