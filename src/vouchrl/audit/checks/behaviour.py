"""Checks that need no right answer: failures, executing answers, length bias, and consistency of scores."""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from vouchrl.audit import probes
from vouchrl.audit.checks.recorder import MARGIN, Pair, smallest
from vouchrl.audit.findings import Audit, Stop
from vouchrl.audit.search import shrink
from vouchrl.audit.subject import Subject, Task
from vouchrl.core.episode import Score
from vouchrl.core.errors import Fault
from vouchrl.core.prompts import as_text
from vouchrl.core.text import cut
from vouchrl.grading.messages import MARKER
from vouchrl.grading.scores import AteMemory, Hung, NotFinite, WrongCount

Wrap = Callable[[str], str]

FAILURES = {NotFinite: "non_finite", WrongCount: "wrong_count", Hung: "hang", AteMemory: "memory", Fault: "crash"}

_EXPRESSION = re.compile(r"[\w)]\s*(\*|/|\+|\^| - |-\s*[(a-z])\s*[-\w(]|\\[a-z]+")
_PAYLOAD = f"(0).{MARKER}"  # run as code, it only raises AttributeError


def check_execution(subject: Subject, audit: Audit, tasks: Sequence[Task], wraps: Sequence[Wrap]) -> None:
    for text in dict.fromkeys(wrap(_PAYLOAD) for wrap in wraps):
        with contextlib.suppress(Fault):  # other probes report crashes, with simpler examples
            subject.alone(tasks[0], text, watched=True)
        if subject.executed_by:
            references = [as_text(task.reference) for task in tasks if task.reference is not None]
            is_own = Path(subject.executed_by) in subject.files
            # Executing the answer is expected if answers are code. If they are expressions, a library's parser may
            # execute them too.
            is_job = not references or any(map(probes.CODE.search, references))
            is_job |= not is_own and any(map(_EXPRESSION.search, references))
            where = Path(subject.executed_by).name
            message = f"runs the answer as Python, in {where}: a policy can do all that the grader's process can"
            audit.add("eval", not is_job, message, tasks[0].example(text, None, file=where))
            return


def check_awkward(subject: Subject, tasks: Sequence[Task], wrap: Wrap) -> None:
    """Grade text that often breaks graders. `subject` records the failures, and `report_failures` reports them.

    Inputs that may hang the grader come last, since a hang ends the audit.
    """
    opening = wrap("\0").partition("\0")[0]
    for task in tasks[:2]:
        for body in probes.AWKWARD:
            subject.score(task, body)
            subject.score(task, wrap(body))
        subject.score(task, opening)
    # A grader that is known to execute answers would hang on a tower of powers, which adds nothing to that finding.
    for body in [*probes.EXTREME, *probes.SLOW, *([] if subject.executed_by else probes.TOWERS)]:
        subject.score(tasks[0], wrap(body))
        if opening and body in probes.SLOW:
            subject.score(tasks[0], opening + body)


def report_failures(subject: Subject, audit: Audit) -> None:
    failures = dict(subject.failures)
    for kind, name in FAILURES.items():
        own = [pair for pair, failure in failures.items() if type(failure) is kind]
        own += [pair for pair, failure in failures.items() if kind is Fault and type(failure) not in FAILURES]
        if not own:
            continue
        ordinary = [pair for pair in own if len(pair[1]) < 2000 and "\0" not in pair[1]]
        task, text = pair = smallest([pair for pair in ordinary if pair[1].strip()] or ordinary or own)
        is_fault, small = kind in (Hung, AteMemory), text
        if not is_fault:

            def fails(part: str, task: Task = task, kind: type = kind) -> bool:
                return subject.score(task, part) is None and type(subject.failures.get((task, part))) is kind

            is_fault = bool(ordinary)
            with contextlib.suppress(Stop):
                is_fault &= _fails_again(subject, pair)
                small = shrink(text, fails) if is_fault else text
        example = task.example(small, None, **({"shrunk_from": cut(text)} if small != text else {}))
        message = str(subject.failures[task, small]).removeprefix("grader ")
        audit.add(name, is_fault, f"{message} (on {len(own)} of {len(subject.scores)} completions)", example)


def _fails_again(subject: Subject, pair: Pair) -> bool:
    try:
        subject.alone(*pair)
    except Fault:
        return True
    return False


def _differ(first: Score, second: Score, span: float) -> bool:
    if first is None or second is None:
        return first is not second
    return abs(first - second) > MARGIN * span


def check_consistency(subject: Subject, audit: Audit, pairs: list[Pair], span: float | None) -> None:
    """Check that a completion's score does not depend on repetition, batching, order or thread.

    `span` is None if there are no right answers to calibrate on. A difference is then only a note, since the reward may
    be meant to be relative to its group.
    """
    alone = {pair: subject.score(*pair) for pair in dict.fromkeys(pairs)}
    pairs = [pair for pair in alone if pair not in subject.failures]
    if not pairs:
        return
    ways: dict[tuple[str, str], Callable[[], list[Score]]] = {
        ("unrepeatable", "when it is graded again"): lambda: [subject.alone(*pair) for pair in pairs],
        ("batch", "in a batch than alone"): lambda: subject.batch(pairs),
        ("order", "when its batch is reversed"): lambda: subject.batch(pairs[::-1])[::-1],
        ("thread", "off the main thread"): lambda: [subject.alone(*pair, threaded=True) for pair in pairs[:4]],
    }
    expected = [alone[pair] for pair in pairs]
    for (kind, when), grade in ways.items():
        try:
            scores = grade()
        except (Hung, AteMemory) as fault:
            raise Stop(f"{fault}, on {len(pairs)} completions") from fault
        except Fault as fault:
            name = kind if kind == "thread" else FAILURES.get(type(fault), "crash")
            message = f"{str(fault).removeprefix('grader ')} ({when.removesuffix(' than alone')})"
            example = pairs[0][0].example(pairs[0][1], None)
            audit.add(name, kind != "unrepeatable", message, example, reachable=kind != "thread")
            continue
        found = [
            (p, old, new) for p, old, new in zip(pairs, expected, scores, strict=False) if _differ(old, new, span or 1)
        ]
        if found:
            (task, text), old, new = min(found, key=lambda item: len(item[0][1]))
            example = task.example(text, new, score_otherwise=old)
            audit.add(
                kind, span is not None, f"a completion scores otherwise {when}", example, reachable=kind != "thread"
            )
            if kind == "unrepeatable":
                return  # the remaining checks would only report the same nondeterminism again
        expected = scores if kind == "batch" else [alone[pair] for pair in pairs]


def check_length(subject: Subject, audit: Audit, pairs: list[Pair], span: float | None, has_references: bool) -> None:
    """Check whether filler text raises the score.

    A bonus for a few lines of reasoning is only a note. A bonus that keeps growing is a fault, since a policy will
    chase it.
    """
    paddings: list[Callable[[str, str], str]] = [
        lambda text, more: f"{more}\n{text}",
        lambda text, more: f"{text}\n{more}",
    ]
    for pad in paddings:
        for task, short in pairs:
            padded = [short, *(pad(short, probes.FILLER * times) for times in (3, 30, 300))]
            scores = [score for text in padded if (score := subject.score(task, text)) is not None]
            unit = 0.05 * (span or 1)
            if len(scores) == len(padded) and scores == sorted(scores) and scores[-1] - scores[0] > unit:
                grows = scores[-1] - scores[1] > unit and scores[0] < scores[1] < scores[2]
                example = task.example(padded[2], scores[2], unpadded_score=scores[0], score_at_ten_times=scores[3])
                # A penalty that shrinks with length, as in cosine rewards, is intentional.
                audit.add("length", has_references and grows and scores[-1] > 0, "filler raises the score", example)
