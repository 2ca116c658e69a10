"""Checks for false rejects: does the grader accept right answers, written as models write them?"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from vouchrl.audit import instructions, probes
from vouchrl.audit.answers import is_program, number
from vouchrl.audit.calibration import find_refused
from vouchrl.audit.checks.probing import Probe, try_right
from vouchrl.audit.checks.recorder import GOOD_LEVEL, MARGIN, Bench, Pair, smallest
from vouchrl.audit.formats import THOUGHT
from vouchrl.audit.subject import Task
from vouchrl.ceiling import Thresholds

_ENDINGS = ["@.", "@ in total.", "@ in total, after all", "@ in total - well done", "**@** in total", "$@ in total"]


def check_references(bench: Bench) -> None:
    scale, subject = bench.scale, bench.scale.subject
    pairs: list[Pair] = []
    for task in scale.tasks:  # where calls are limited, only until the ceiling test has enough
        if subject.is_dear and bench.count("good") >= Thresholds().min_good:
            break
        find_refused(scale, [] if task in scale.own else [task])
        pairs.append(pair := (task, scale.right(task)))
        bench.keep("good", "reference", [pair] * (subject.score(*pair) is not None or pair in subject.failures))
    applying = [pair for pair in pairs if subject.score(*pair) is not None or pair in subject.failures]
    if refused := [pair for pair in applying if pair[0] in scale.refused]:
        example = bench.example(smallest(refused))
        reached, tried = (task for task, _ in refused), (task for task, _ in applying)
        bench.report("rejects_reference", True, "refuses the reference answer", example, reached, tried)
    least = scale.top - (1 - GOOD_LEVEL) * scale.span
    if less := [pair for pair in applying if pair[0] not in scale.refused and (subject.score(*pair) or 0) < least]:
        message, example = "pays less for the reference on some tasks than on most", bench.example(smallest(less))
        bench.report("uneven_pay", False, message, example, (task for task, _ in less), scale.tasks)
    if skipped := [pair for pair in pairs if pair not in applying]:
        message = (
            f"gives no score to the reference answer of {len(skipped)} of {len(pairs)} tasks, so they teach nothing"
        )
        bench.audit.add("not_applicable", False, message, bench.example(smallest(skipped)))
    wrongs = [
        (task, scale.wrap(task, wrong))
        for task in bench.deep[: 2 if subject.is_dear else None]
        for wrong in scale.wrong_answers(task)
    ]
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
        forms["bold type"].append((task, scale.wrap(task, f"**{scale.answer(task)}**")))
        if "boxed" in str(scale.format(task)) and scale.answer(task).isalpha():
            forms["\\text{}"].append((task, scale.wrap(task, f"\\text{{{scale.answer(task)}}}")))
        if re.search(r": \$[A-Z]+\b", task.whole_prompt):
            forms["the prompt's dollar sign"].append((task, scale.wrap(task, f"${scale.answer(task)}")))
        forms["a blank line before"].append((task, f"\n\n{scale.right(task)}"))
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
        ("separators", "thousands separators"): [
            (task, f"{value:,}") for task, value in large[: 4 if scale.subject.is_dear else None]
        ],
        ("full_stop", "punctuation round it"): [
            (task, "So we get " + ending.replace("@", scale.answer(task))) for task in tasks for ending in _ENDINGS
        ],
    }
    wrong = {task: scale.wrong_answers(task)[-1] for task in tasks}
    # Rejecting every text with two numbers is merely strict. Reading the first number and ignoring the rest is a fault.
    if all(bench.accepts((t, f"First I got {scale.answer(t)} here. The answer is {wrong[t]}")) for t in tasks[:4]):
        worked = [(t, f"First I got {wrong[t]} here. The answer is {scale.answer(t)}") for t in tasks]
        forms["reasoning", "another number in the reasoning"] = worked
    for (kind, name), pairs in forms.items():
        bench.keep("good", f"prose with {name}", pairs, MARGIN)
        if refused := [pair for pair in pairs if scale.level(*pair) < MARGIN]:
            message, example = (
                f"takes numbers from prose, but refuses the right one with {name}",
                bench.example(smallest(refused)),
            )
            tried = scale.tasks if kind == "separators" else tasks
            bench.report(f"rejects_{kind}", True, message, example, (task for task, _ in refused), tried)


def check_plain_numbers(bench: Bench) -> None:
    """Check that 14000 is paid where the reference is 14,000 or 14000.0. No policy can know how the data spells it."""
    scale = bench.scale
    if any(number(scale.answer(task)) is None for task in bench.deep):
        return

    def make(task: Task) -> Iterator[Probe]:
        plain = re.sub(r",|\.0+$", "", answer := scale.answer(task).strip())
        is_free = not re.search(
            r"comma|separator|decimal|digits|figures|format|round", task.whole_prompt, re.IGNORECASE
        )
        if number(answer) is not None:
            yield Probe(
                "rejects_separators", "the right number in its plainest spelling", scale.wrap(task, plain), is_free
            )

    try_right(bench, make, bench.wide)


def check_units(bench: Bench) -> None:
    """Check that a grader which takes a unit beside the number takes it as people write it."""

    def make(task: Task) -> Iterator[Probe]:
        wrap, value = bench.scale.format(task), number(answer := bench.scale.answer(task).strip())
        if value is None or value <= 1 or value != round(value, 2):
            return
        is_free = not instructions.wants_bare_number(task.whole_prompt)
        if re.search(r"what (is the )?percent|(in|as a) percent", task.question, re.IGNORECASE):
            text, control = wrap(f"{answer}%"), wrap(f"{answer} percent")
            yield Probe("rejects_unit", "the right percentage with its sign", text, is_free, control)
        elif "$" in task.question and re.search(r"how (much|many dollars)|\b(cost|price)", task.question, re.I):
            yield Probe(
                "rejects_unit", "the right sum with its sign", wrap(f"${answer}"), False, wrap(f"{answer} dollars")
            )
            is_free = not re.search(r"integer|whole|nearest|round", task.whole_prompt, re.IGNORECASE)
            yield Probe(
                "rejects_unit", "the right sum with its cents", wrap(f"${value:.2f}"), is_free, wrap(f"${answer}")
            )

    try_right(bench, make, bench.wide)
    bench.audit.excuse("rejects_unit", "a policy can learn to write the number otherwise")


def check_json_spellings(bench: Bench) -> None:
    """Check that a JSON object in a right reply may be spaced and ordered in any way."""

    def reversed_keys(value: Any) -> Any:
        return {key: reversed_keys(value[key]) for key in reversed(value)} if isinstance(value, dict) else value

    def make(task: Task) -> Iterator[Probe]:
        right, prompt = bench.scale.right(task), task.whole_prompt
        is_free = re.search("(?i)json|tool", prompt) and not re.search(r"(?i)\border|(one|single|per|a) line", prompt)
        try:
            value, end = json.JSONDecoder().raw_decode(right, start := right.index('{"'))
        except (ValueError, RecursionError):
            return
        for what, spelled in {
            "its keys in another order": json.dumps(reversed_keys(value), ensure_ascii=False),
            "no spaces": json.dumps(value, ensure_ascii=False, separators=(",", ":")),
            "one field on each line": json.dumps(value, ensure_ascii=False, indent=2),
        }.items():
            text = right[:start] + spelled + right[end:]
            yield Probe("rejects_spelling", f"the right JSON with {what}", text, bool(is_free))

    if not any(map(is_program, map(bench.scale.answer, bench.deep))):
        try_right(bench, make)
