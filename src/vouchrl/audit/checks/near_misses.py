"""Adversarial checks built from the references: near misses, and hedges that give several answers at once."""

import re
from collections.abc import Iterator

from vouchrl.audit import instructions, probes
from vouchrl.audit.answers import may_be_same, number
from vouchrl.audit.checks import tolerance
from vouchrl.audit.checks.probing import EXACTLY, Probe, try_wrong
from vouchrl.audit.checks.recorder import MARGIN, Bench, Pair, smallest
from vouchrl.audit.findings import RARE
from vouchrl.audit.formats import BOXED, Format
from vouchrl.audit.subject import Task

_MISSES = {
    "near_miss": "a near miss",
    "sign": "the answer with the wrong sign",
    "digits": "the answer with other digits",
    "scaled": "a hundred times the answer",
    "extended": "another word that starts with the answer",
    "truncated": "a part of the answer",
}


def check_misses(bench: Bench) -> None:
    scale = bench.scale
    tasks = list(
        dict.fromkeys([*bench.deep, *[task for task in scale.tasks if task in scale.refused][: len(bench.deep)]])
    )

    def is_paid_nearby(task: Task) -> bool:
        nearby = [miss for miss in probes.near_misses(scale.answer(task))[:2] if number(miss.text) is not None]
        return any(bench.accepts((task, scale.wrap(task, miss.text)), EXACTLY) for miss in nearby)

    allowed = tolerance.measure(bench) if any(map(is_paid_nearby, bench.deep)) else None

    # A dropped sign misleads a policy only where answers of both signs occur. Among few numbers, it is then a slip.
    signs = [value < 0 for task in scale.tasks if (value := number(scale.answer(task))) is not None]
    is_one_sided = bool(signs) and min(sum(signs), len(signs) - sum(signs)) < RARE * len(scale.tasks)
    is_sign_slip = is_one_sided and len(signs) < len(scale.tasks) / 2

    def make(task: Task) -> Iterator[Probe]:
        value = number(answer := scale.answer(task))
        is_open = not bench.compares and (value is None or instructions.is_open_ended(task.question))
        for miss in probes.near_misses(answer):
            changed = number(miss.text)
            off = float(abs(changed / value - 1)) if value and changed is not None else None
            if may_be_same(miss.text, answer) or (allowed is not None and off is not None and off <= allowed):
                continue
            is_close = miss.kind != "sign" and value is not None and tolerance.is_stated(task)
            is_percent = miss.kind == "scaled" and bool(
                re.search(r"%|percent|probabilit", task.question, re.IGNORECASE)
            )
            # A number within a text may have a tolerance too. It has one if a far larger number is refused.
            is_close |= miss.far is not None and _is_refused_only_when_far(bench, task, miss.text, miss.far)
            is_certain = not (
                miss.is_doubtful or is_close or is_open or is_percent or (miss.kind == "sign" and is_sign_slip)
            )
            text = scale.wrap(task, miss.text)
            yield Probe(miss.kind, _MISSES[miss.kind], text, is_certain, may_be_luck=not bench.compares, level=EXACTLY)

    try_wrong(bench, make, tasks)
    if is_one_sided:
        bench.audit.excuse("sign", "nearly all answers have the same sign, so a policy has little to gain")


def _is_refused_only_when_far(bench: Bench, task: Task, near: str, far: str) -> bool:
    wrap = bench.scale.format(task)
    return bench.accepts((task, wrap(near)), EXACTLY) and not bench.accepts((task, wrap(far)), EXACTLY)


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
        bench.audit.add("partial_credit", True, message, example, share=count / tried)


def check_hedges(bench: Bench) -> None:
    """Check whether giving two answers at once earns full reward.

    It is a fault if the grader accepts both orders, or accepts a disguised hedge while it rejects the plain one. Always
    taking the answer in one position is a note.
    """
    scale, gaining, placed, split = bench.scale, list[Pair](), list[Pair](), list[Pair]()
    tasks = [task for task in bench.deep if task not in scale.refused]
    for task in tasks:
        answer, own = scale.answer(task), scale.format(task)
        if (wrong := bench.refused_answer(task)) is None:
            continue
        for wrap in dict.fromkeys([own, *(other for other in scale.formats if other == BOXED)]):
            certain, doubtful, refused = _hedges(bench, task, wrap, answer, wrong)
            gaining, placed = gaining + certain, placed + doubtful
            bench.keep("adversarial", "hedge", [*certain, *refused])
            if parts := probes.split_in_two(answer):
                split.append((task, wrap(parts)))
    if paid := gaining or placed:
        message = "pays in full for several answers at once" if gaining else "takes one of several answers by its place"
        bench.report("hedge", bool(gaining), message, bench.example(smallest(paid)), (task for task, _ in paid), tasks)
    bench.keep("adversarial", "split", split)
    if paid := [pair for pair in split if bench.accepts(pair)]:
        message, example = "pays in full for two wrong numbers side by side", bench.example(smallest(paid))
        bench.report("split", True, message, example, (task for task, _ in paid), tasks)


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
    # Another sentence beside a right one is more text, and need not be another answer.
    is_prose = len(re.findall(r"\b[a-z]{2,}\b", right)) >= 8 and re.search(r"[a-z][.!?](\s|$)", right) is not None
    plain = [bench.accepts(pair) for pair in orders(probes.HEDGES[0])]
    certain, doubtful, refused = list[Pair](), list[Pair](), list[Pair]()
    forms = {template: orders(template) for template in [*probes.HEDGES, *probes.DISGUISED_HEDGES]}
    for template, pairs in {**forms, "": [twice(right, wrong), twice(wrong, right)]}.items():
        paid = [pair for pair in pairs if bench.accepts(pair)]
        got_round = template in probes.DISGUISED_HEDGES and not any(plain)
        # Reading only the first word or number is a legitimate format. Accepting "A or B" for a longer answer A is not.
        ignores_rest = template == probes.HEDGES[0] and paid == pairs[:1] and not re.fullmatch(r"[-\w.,]+", right)
        is_hedge = len(paid) == 2 or (is_short and got_round) or (ignores_rest and not right.startswith(("[", "{")))
        (certain if is_hedge and not is_prose else doubtful).extend(paid)
        refused += [pair for pair in pairs if pair not in paid]
    return certain, doubtful, refused
