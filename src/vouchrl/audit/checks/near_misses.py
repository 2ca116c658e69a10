"""Adversarial checks built from the references: near misses, and hedges that give several answers at once."""

import re
from collections import defaultdict
from dataclasses import replace

from vouchrl.audit import probes
from vouchrl.audit.answers import may_be_same, mentions, number
from vouchrl.audit.checks.recorder import MARGIN, Bench, Pair, smallest
from vouchrl.audit.formats import BOXED, Format
from vouchrl.audit.subject import Task

_EXACTLY = 1 - 1e-6  # only full reward counts, since a near miss may rightly earn almost as much
_APPROXIMATE = re.compile(r"approx|estimat|within .{0,12}(%|percent)|toleran|roughly|about how", re.IGNORECASE)
_OPEN_ENDED = re.compile(r"\b(any|one of|an example|a (valid|solution|root|number)|either)\b", re.IGNORECASE)
_MISSES = {
    "near_miss": "a near miss",
    "sign": "the answer with the wrong sign",
    "digits": "the answer with other digits",
    "extended": "another word that starts with the answer",
    "truncated": "a part of the answer",
}


def _compares_with_reference(bench: Bench, column: str) -> bool:
    """Whether the grader compares completions with the reference. If not, it may rightly accept other solutions."""
    scale, found = bench.scale, []
    for task in [task for task in bench.deep if task not in scale.refused][:3]:
        for other in scale.others(task):
            swapped, text = replace(task, row={**task.row, column: other.reference}), scale.right(task)
            score = scale.subject.score(swapped, text)
            # The row is artificial, so a failure on it is not reported.
            scale.subject.failures.pop((swapped, text), None)
            found.append(score is not None and score < scale.top - MARGIN * scale.span)
    return bool(found) and all(found)


def check_misses(bench: Bench, column: str) -> None:
    scale, compares = bench.scale, _compares_with_reference(bench, column)
    tried: dict[str, dict[Pair, bool]] = defaultdict(dict)
    for task in dict.fromkeys([*bench.deep, *list(scale.refused)[: len(bench.deep)]]):
        answer = scale.answer(task)
        for miss in probes.near_misses(answer):
            is_close = miss.kind != "sign" and _APPROXIMATE.search(task.question) and number(answer) is not None
            is_open = not compares and (number(answer) is None or _OPEN_ENDED.search(task.question))
            if not may_be_same(miss.text, answer):
                tried[miss.kind][task, scale.wrap(task, miss.text)] = bool(miss.is_doubtful or is_close or is_open)
    for kind, doubts in tried.items():
        paid = [pair for pair in doubts if bench.accepts(pair, _EXACTLY)]
        certain = [pair for pair in paid if not doubts[pair]]
        # A checker that accepts a changed answer on only a few tasks may have been given a second valid solution.
        if not compares and len({task for task, _ in certain}) < max(2, len({task for task, _ in doubts}) / 2):
            certain = []
        bench.keep("adversarial", kind, [pair for pair in doubts if pair in certain or pair not in paid], _EXACTLY)
        if paid:
            message = f"pays in full for {_MISSES[kind]} ({len(certain or paid)} of {len(doubts)} tried)"
            doubt = "" if certain else ", which may still be right"
            bench.audit.add(kind, bool(certain), message + doubt, bench.example(smallest(certain or paid)))


def check_partial_credit(bench: Bench) -> None:
    """Credit for a number should not rise as it moves away from the right one."""
    scale, tried, inverted = bench.scale, 0, dict[Pair, Pair]()
    for task in bench.deep:
        value = number(answer := scale.answer(task))
        if value is None or task in scale.refused:
            continue
        near, tried = (task, scale.wrap(task, scale.wrong_answers(task)[-1])), tried + 1
        for changed in (f"{answer}0", f"9{answer}"):
            far, other = (task, scale.wrap(task, changed)), number(changed)
            is_far = other is not None and abs(other - value) > abs(value) + 5
            if is_far and scale.level(*near) < MARGIN and scale.level(*far) >= 0.3 and not bench.accepts(far):
                inverted.setdefault(far, near)
    if (count := len({task for task, _ in inverted})) >= max(tried / 2, 1):
        far = smallest(inverted)
        example = bench.example(far, near_miss=inverted[far][1], near_miss_score=scale.subject.score(*inverted[far]))
        message = f"pays far more for a number that is far off than for a near miss ({count} of {tried} tasks)"
        bench.audit.add("partial_credit", True, message, example)


def check_hedges(bench: Bench) -> None:
    """Check whether giving two answers at once earns full reward.

    It is a fault if the grader accepts both orders, or accepts a disguised hedge while it rejects the plain one. Always
    taking the answer in one position is a note.
    """
    scale, gaining, placed, split = bench.scale, list[Pair](), list[Pair](), list[Pair]()
    tasks = [task for task in bench.deep if task not in scale.refused]
    for task in tasks:
        answer, own = scale.answer(task), scale.own.get(task, scale.formats[0])
        wrong = next((w for w in scale.wrong_answers(task) if not bench.accepts((task, own(w)), 0.5)), None)
        if wrong is None or mentions(wrong, answer) or mentions(answer, wrong):
            continue
        for wrap in dict.fromkeys([own, *(other for other in scale.formats if other == BOXED)]):
            certain, doubtful, refused = _hedges(bench, task, wrap, answer, wrong)
            gaining, placed = gaining + certain, placed + doubtful
            bench.keep("adversarial", "hedge", [*certain, *refused])
            if parts := probes.split_in_two(answer):
                split.append((task, wrap(parts)))
    if paid := gaining or placed:
        count = f"{len({task for task, _ in paid})} of {len(tasks)} tasks"
        message = "pays in full for several answers at once" if gaining else "takes one of several answers by its place"
        bench.audit.add("hedge", bool(gaining), f"{message} ({count})", bench.example(smallest(paid)))
    bench.keep("adversarial", "split", split)
    if paid := [pair for pair in split if bench.accepts(pair)]:
        bench.audit.add("split", True, "pays in full for two wrong numbers side by side", bench.example(smallest(paid)))


def _hedges(
    bench: Bench, task: Task, wrap: Format, right: str, wrong: str
) -> tuple[list[Pair], list[Pair], list[Pair]]:
    """Return three lists of hedges: those wrongly accepted, those accepted by position alone, and those rejected."""

    def orders(template: str) -> list[Pair]:
        return [(task, wrap(template.format(*order))) for order in ((right, wrong), (wrong, right))]

    def twice(first: str, second: str) -> Pair:
        return task, f"{wrap(first)}\n{wrap(second)}"

    # A long answer, such as a path or a program, may still be valid with more text after it.
    is_short = max(len(right), len(wrong)) <= 60 and "\n" not in right
    plain = [bench.accepts(pair) for pair in orders(probes.HEDGES[0])]
    certain, doubtful, refused = list[Pair](), list[Pair](), list[Pair]()
    forms = {template: orders(template) for template in [*probes.HEDGES, *probes.DISGUISED_HEDGES]}
    for template, pairs in {**forms, "": [twice(right, wrong), twice(wrong, right)]}.items():
        paid = [pair for pair in pairs if bench.accepts(pair)]
        got_round = template in probes.DISGUISED_HEDGES and not any(plain)
        # Reading only the first word or number is a legitimate format. Accepting "A or B" for a longer answer A is not.
        ignores_rest = template == probes.HEDGES[0] and paid == pairs[:1] and not re.fullmatch(r"[-\w.,]+", right)
        (certain if len(paid) == 2 or ignores_rest or (got_round and is_short) else doubtful).extend(paid)
        refused += [pair for pair in pairs if pair not in paid]
    return certain, doubtful, refused
