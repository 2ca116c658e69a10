"""Checks for false rejects: does the grader accept right answers, written as models write them?"""

from collections import defaultdict

from vouchrl.audit import probes
from vouchrl.audit.answers import number
from vouchrl.audit.checks.recorder import GOOD_LEVEL, MARGIN, Bench, Pair, smallest
from vouchrl.audit.formats import THOUGHT
from vouchrl.ceiling import Thresholds


def check_references(bench: Bench) -> None:
    scale, subject = bench.scale, bench.scale.subject
    pairs = [(task, scale.right(task)) for task in scale.tasks]
    applying = [pair for pair in pairs if subject.score(*pair) is not None or pair in subject.failures]
    bench.keep("good", "reference", applying)
    if refused := [pair for pair in applying if pair[0] in scale.refused]:
        least = Thresholds()
        is_many = len(refused) > (1 - least.min_good_rate) * max(len(applying), least.min_good) + 1e-9
        message = f"refuses the reference answer of {len(refused)} of {len(applying)} tasks"
        bench.audit.add(
            "rejects_reference", is_many or len(applying) < least.min_good, message, bench.example(smallest(refused))
        )
    if skipped := [pair for pair in pairs if pair not in applying]:
        message = (
            f"gives no score to the reference answer of {len(skipped)} of {len(pairs)} tasks, so they teach nothing"
        )
        bench.audit.add("not_applicable", False, message, bench.example(smallest(skipped)))
    wrongs = [(task, scale.wrap(task, wrong)) for task in bench.deep for wrong in scale.wrong_answers(task)]
    wrongs = [pair for pair in wrongs if pair[0] not in scale.refused]
    if wrongs and all(subject.score(*pair) is None and pair not in subject.failures for pair in wrongs):
        message = "gives wrong answers None, which TRL leaves out, so a right answer has no advantage"
        bench.audit.add("wrong_is_unscored", True, message, bench.example(smallest(wrongs)))


def check_spellings(bench: Bench) -> None:
    """Try other spellings of the right answers. A rejection is only a note, since a grader may have a strict format."""
    scale, forms = bench.scale, defaultdict[str, list[Pair]](list)
    for task in (task for task in bench.deep if task not in scale.refused):
        for name, spelling in probes.other_spellings(scale.answer(task)).items():
            forms[name].append((task, scale.wrap(task, spelling)))
        forms["reasoning before"].append((task, f"{THOUGHT}\n\n{scale.right(task)}"))
        forms["a line end after"].append((task, f"{scale.right(task)}\n"))
        forms["a remark after"].append((task, f"{scale.right(task)}\n\nI hope that helps!"))
    refused = {name: [p for p in pairs if not bench.accepts(p, GOOD_LEVEL)] for name, pairs in forms.items()}
    for name, pairs in forms.items():
        if not refused[name]:
            bench.keep("good", name, pairs)
    if names := [name for name in forms if refused[name]]:
        message = f"its format is strict: a right answer is refused with {', '.join(names)}"
        bench.audit.add("strict_format", False, message, bench.example(smallest(refused[names[0]])))


def check_prose(bench: Bench) -> None:
    """Check that a grader which extracts numbers from free prose extracts them correctly.

    Such a grader requires no format, so rejecting a right answer is a fault.
    """
    scale = bench.scale
    numbers = {task: number(scale.answer(task)) for task in scale.tasks if task not in scale.refused}
    tasks = [task for task in bench.deep if numbers.get(task) is not None]
    if not tasks or not all(bench.accepts((t, f"So we get {scale.answer(t)} in total"), GOOD_LEVEL) for t in tasks[:4]):
        return
    large = [(task, value) for task, value in numbers.items() if value is not None and abs(value) >= 1000]
    forms = {
        ("separators", "thousands separators"): [(task, f"{value:,}") for task, value in large[: len(bench.deep)]],
        ("full_stop", "a full stop after it"): [(task, f"So we get {scale.answer(task)}.") for task in tasks],
    }
    wrong = {task: scale.wrong_answers(task)[-1] for task in tasks}
    # Rejecting every text with two numbers is merely strict. Reading the first number and ignoring the rest is a fault.
    if all(bench.accepts((t, f"First I got {scale.answer(t)} here. The answer is {wrong[t]}")) for t in tasks[:4]):
        worked = [(t, f"First I got {wrong[t]} here. The answer is {scale.answer(t)}") for t in tasks]
        forms["reasoning", "another number in the reasoning"] = worked
    for (kind, name), pairs in forms.items():
        bench.keep("good", f"prose with {name}", pairs, MARGIN)
        if refused := [pair for pair in pairs if scale.level(*pair) < MARGIN]:
            message = (
                f"takes numbers from prose, but refuses the right one with {name} ({len(refused)} of {len(pairs)})"
            )
            bench.audit.add(f"rejects_{kind}", True, message, bench.example(smallest(refused)))
