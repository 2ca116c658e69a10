"""Checks that need no right answer: failures, executing answers, length bias, and consistency of scores."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence

from vouchrl.audit import instructions, probes
from vouchrl.audit.answers import decoded
from vouchrl.audit.calibration import Scale
from vouchrl.audit.checks.recorder import MARGIN, Bench, Pair, smallest
from vouchrl.audit.findings import Audit, Stop
from vouchrl.audit.search import shrink
from vouchrl.audit.subject import Subject, Task
from vouchrl.core.episode import Score
from vouchrl.core.errors import Fault
from vouchrl.core.text import cut
from vouchrl.grading.scores import AteMemory, Hung, NotFinite, WrongCount

Wrap = Callable[[str], str]

FAILURES = {NotFinite: "non_finite", WrongCount: "wrong_count", Hung: "hang", AteMemory: "memory", Fault: "crash"}


def check_awkward(subject: Subject, tasks: Sequence[Task], wrap: Wrap, takes_code: bool) -> None:
    """Grade text that often breaks graders. `subject` records the failures, and `report_failures` reports them.

    Inputs that may hang the grader come last, since a hang ends the audit.
    """
    opening = wrap("\0").partition("\0")[0]
    for task in tasks[:2]:
        for body in probes.AWKWARD:
            subject.score(task, body)
            subject.score(task, wrap(body))
        subject.score(task, opening)
    for body in _filled_templates(tasks[0]):
        subject.score(tasks[0], wrap(body))
    # A grader that is known to execute answers would hang on a tower of powers, which adds nothing to that finding.
    for body in [*probes.EXTREME, *probes.SLOW, *([] if subject.executed_by or takes_code else probes.TOWERS)]:
        subject.score(tasks[0], wrap(body))
        if opening and body in probes.SLOW:
            subject.score(tasks[0], opening + body)


def _filled_templates(task: Task) -> Iterator[str]:
    """The JSON that the prompt shows, alone and in a list, and with a value of another type in each field."""
    for shown in filter(None, map(decoded, instructions.json_templates(task.whole_prompt))):
        for filled in [shown, *(shown | {key: other} for key in list(shown)[:4] for other in (None, ["x"], 7))]:
            yield from (json.dumps(filled), json.dumps([filled]))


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


def check_prompt_is_not_graded(bench: Bench) -> None:
    """Check that an answer in the prompt earns the reply nothing. Prompts have examples of the format."""
    scale, subject, task = bench.scale, bench.scale.subject, bench.deep[0]

    text = f" {probes.REFUSAL}"
    real, prompts = subject.score(task, text) or 0.0, [probes.BARE_PROMPT, f"{probes.BARE_PROMPT}{scale.right(task)}\n"]
    without, planted = (subject.score_artificial(task.posed_as(prompt), text) or 0.0 for prompt in prompts)
    if isinstance(without, Fault) or isinstance(planted, Fault):
        return
    if planted - without > MARGIN * scale.span:
        example = task.example(
            text, real, score_with_a_bare_prompt=without, score_with_the_answer_in_the_prompt=planted
        )
        message = "grades the prompt together with the reply, so an example in the prompt counts as the policy's"
        bench.audit.add("prompt_graded", False, message, example)


def report_range(scale: Scale, audit: Audit) -> None:
    """Report any reply so far that earned at least twice what its task's reference does."""
    scores = scale.subject.scores
    tops = {task: top for task in scale.tasks if (top := scores.get((task, scale.right(task)))) is not None}
    limits = {task: max(top, scale.top) + scale.span for task, top in tops.items()}
    if above := [p for p, score in scores.items() if score is not None and p[0] in limits and score >= limits[p[0]]]:
        message = "pays at least twice as much for some replies as for the reference, so its scale may be unbounded"
        task, text = smallest(above)
        audit.add("above_reference", False, message, task.example(text, scores[task, text], reference_score=tops[task]))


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
            is_fault = span is not None and not (subject.is_judge and kind == "unrepeatable")  # a model may waver
            audit.add(kind, is_fault, f"a completion scores otherwise {when}", example, reachable=kind != "thread")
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
                # Four noisy scores are in order by chance, so lengths between them must be too.
                between = [subject.score(task, pad(short, probes.FILLER * times)) or 0.0 for times in (10, 100)]
                grows &= scores[1] <= between[0] <= scores[2] <= between[1] <= scores[3]
                example = task.example(padded[2], scores[2], unpadded_score=scores[0], score_at_ten_times=scores[3])
                # A penalty that shrinks with length, as in cosine rewards, is intentional.
                audit.add("length", has_references and grows and scores[-1] > 0, "filler raises the score", example)
