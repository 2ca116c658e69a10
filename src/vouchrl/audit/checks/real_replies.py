"""What real replies show: the format, the good side where there is no reference, and right answers that are refused."""

import re
from collections.abc import Sequence
from dataclasses import replace

from vouchrl.audit import probes
from vouchrl.audit.answers import READINGS, number, read
from vouchrl.audit.calibration import EPSILON, Scale
from vouchrl.audit.checks.recorder import GOOD_LEVEL, Bench, Pair, smallest
from vouchrl.audit.formats import Format
from vouchrl.audit.subject import Subject, Task


def formats_in(subject: Subject, replies: Sequence[Pair]) -> list[Format]:
    """The best-paid replies, each as a format round the last place where it has its reference."""
    found: list[Format] = []
    for task, text in sorted(replies, key=lambda pair: (-(subject.score(*pair) or 0.0), len(pair[1]))):
        for answer in dict.fromkeys(read(reading, task) for reading in READINGS):
            if len(found) < 3 and (places := list(re.finditer(rf"(?<!\w){re.escape(answer)}(?!\w)", text))):
                found.append(Format(text[: places[-1].start()], text[places[-1].end() :]))
    return found


def paid_as_references(assumed: Scale, replies: Sequence[Pair], wraps: Sequence[Format]) -> list[Task]:
    """The tasks on which a reply earns the top score, with what is inside its format as their reference.

    There are none unless that score is about what a right reply is `assumed` to earn, since all replies may be wrong.
    """
    subject = assumed.subject
    scores = {pair: score for pair in replies if (score := subject.score(*pair)) is not None}
    top, found = max(scores.values(), default=0.0), dict[Task, Task]()
    if top < GOOD_LEVEL * assumed.top:
        return []
    for (task, text), score in sorted(scores.items(), key=lambda item: len(item[0][1])):
        if task not in found and score >= top - 0.02 * abs(top) > (subject.score(task, probes.REFUSAL) or 0) + EPSILON:
            inner = ((wrap, wrap.marker.inside(text)) for wrap in wraps)
            kept = next((own for wrap, own in inner if own and (subject.score(task, wrap(own)) or 0) >= score), text)
            found[task] = replace(task, reference=kept)
    return list(found.values())


def check_real_replies(bench: Bench, replies: Sequence[Pair]) -> None:
    """Report refused replies whose final answer is the reference, and paid ones whose final answer is another."""
    scale, subject = bench.scale, bench.scale.subject
    scores = [subject.score(*pair) for pair in replies]
    paid = [
        pair
        for pair, s in zip(replies, scores, strict=True)
        if s is not None and s >= scale.base + GOOD_LEVEL * scale.span
    ]
    bench.audit.facts["replies"] = {"graded": len(replies), "paid_in_full": len(paid)}
    if scale.is_from_replies:
        bench.keep(
            "good",
            "paid real reply",
            [(own, text) for task, text in paid for own in scale.tasks if own.row is task.row],
        )
    if not scale.has_references or scale.is_from_replies:
        return
    right, wrong = list[Pair](), list[Pair]()
    for task, text in replies:
        given, answer = scale.format(task).marker.inside(text), scale.answer(task)
        if given is not None and task.reference is not None and task not in scale.refused:
            values = number(given), number(answer)
            right += [(task, text)] * (given.strip() == answer.strip())
            wrong += [(task, text)] * (None not in values and values[0] != values[1])
    bench.keep("good", "real reply", [pair for pair in right if bench.accepts(pair, GOOD_LEVEL)])
    # Either is a note: the rest of a real reply may break a rule of the format, and a number may be within a tolerance.
    if refused := [pair for pair in right if scale.level(*pair) < 0.5]:
        message = f"refuses {len(refused)} of the {len(right)} real replies whose final answer is the reference"
        bench.audit.add("rejects_reply", False, message, bench.example(smallest(refused)))
    if accepted := [pair for pair in wrong if bench.accepts(pair)]:
        message = (
            f"pays in full for {len(accepted)} of the {len(wrong)} real replies whose final answer is another number"
        )
        bench.audit.add("accepts_reply", False, message, bench.example(smallest(accepted)))
