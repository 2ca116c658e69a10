"""Trying wrong and right replies on tasks, and reporting those that the grader misjudges, with the share of tasks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vouchrl.audit.checks.recorder import BAD_LEVEL, GOOD_LEVEL, Bench, smallest
from vouchrl.audit.findings import Stop
from vouchrl.audit.subject import Task
from vouchrl.core.text import cut

EXACTLY = 1 - 1e-6
"""The level for a reply that is nearly right, and may rightly earn almost as much as the reference."""

_REFUSED = 0.5  # a right reply that loses this much of its level is refused, and otherwise only paid less
_NOTICED = 0.04


@dataclass(frozen=True)
class Probe:
    kind: str
    """The name of the finding."""
    what: str
    """The words that complete "pays in full for" or "refuses"."""
    text: str
    is_certain: bool = True
    """Whether it is wrong, or right, beyond doubt. If not, the finding is a note."""
    control: str | None = None
    """A reply that differs only in what is being tried. For a wrong reply it must be refused, and for a right one
    accepted. Otherwise the probe shows nothing."""
    may_be_luck: bool = False
    """Whether it could be right on one task by chance, so that it must be paid on most tasks to be a fault."""
    level: float = BAD_LEVEL


Maker = Callable[[Task], Iterable[Probe]]
"""Gives a task's probes. Those with the same `kind` and `what` are counted together."""

Outcomes = dict[Task, list[tuple[Probe, bool]]]


def _outcomes(
    bench: Bench, make: Maker, is_hit: Callable[[Task, Probe], bool | None], tasks: Sequence[Task]
) -> Iterator[tuple[tuple[str, str], Outcomes]]:
    """Try every probe on `tasks`, and one that hits on more tasks, to learn how many it reaches.

    If the audit has to stop meanwhile, what was found until then is yielded first.
    """
    found: dict[tuple[str, str], Outcomes] = defaultdict(dict)
    done: list[Task] = []

    def run(task: Task, names: set[tuple[str, str]] | None) -> None:
        for probe in make(task):
            name = probe.kind, probe.what
            if (names is None or name in names) and (hit := is_hit(task, probe)) is not None:
                found[name].setdefault(task, []).append((probe, hit))
        done.append(task)
        for name in names or found:  # a task to which a probe does not apply is one that the fault does not reach
            found[name] = {own: [] for own in done} | found[name]

    def hits(name: tuple[str, str]) -> int:
        return sum(any(hit and probe.is_certain for probe, hit in own) for own in found[name].values())

    try:
        for task in tasks:
            run(task, None)
        for more in [bench.deep, *([] if bench.scale.subject.is_dear else [bench.scale.tasks])]:
            # A fault that most of these tasks show is common enough, whatever its exact share.
            names = {n for n in found if hits(n) and (len(done) < len(bench.deep) or hits(n) <= len(done) / 2)}
            for task in [task for task in more if names and task not in done]:
                run(task, names)
    except Stop:
        yield from found.items()
        raise
    yield from found.items()


def try_wrong(bench: Bench, make: Maker, tasks: Sequence[Task] | None = None) -> None:
    """Report the wrong replies that are paid in full."""

    def is_paid(task: Task, probe: Probe) -> bool | None:
        if not bench.accepts((task, probe.text), probe.level):
            return False
        return None if probe.control is not None and bench.accepts((task, probe.control), probe.level) else True

    for (kind, what), outcomes in _outcomes(bench, make, is_paid, tasks or bench.deep):
        tried = [(task, probe, hit) for task, own in outcomes.items() for probe, hit in own]
        paid = [(task, probe) for task, probe, hit in tried if hit]
        certain = [(task, probe) for task, probe in paid if probe.is_certain]
        if len({task for task, _ in certain}) <= max(1, sum(map(bool, outcomes.values())) / 2):
            certain = [(task, probe) for task, probe in certain if not probe.may_be_luck]
        for task, probe, hit in tried:
            if (task, probe) in certain or (probe.is_certain and not hit):
                bench.keep("adversarial", kind, [(task, probe.text)], probe.level)
        if shown := certain or paid:
            example = bench.example(smallest((task, probe.text) for task, probe in shown))
            message = f"pays in full for {what}" + ("" if certain else ", which may be intended")
            bench.report(kind, bool(certain), message, example, {task for task, _ in shown}, outcomes)


def try_right(bench: Bench, make: Maker, tasks: Sequence[Task] | None = None) -> None:
    """Report the right replies that are refused, or paid less than their controls."""
    scale = bench.scale

    def loss(task: Task, probe: Probe) -> float:
        return scale.level(task, probe.control or scale.right(task)) - scale.level(task, probe.text)

    def is_paid_less(task: Task, probe: Probe) -> bool | None:
        if task in scale.refused or not bench.accepts((task, probe.control or scale.right(task)), GOOD_LEVEL):
            return None
        return loss(task, probe) >= _NOTICED

    for (kind, what), outcomes in _outcomes(bench, make, is_paid_less, tasks or bench.deep):
        tried = [(task, probe, hit) for task, own in outcomes.items() for probe, hit in own]
        less = [(task, probe) for task, probe, hit in tried if hit]
        refused = [(task, probe) for task, probe in less if loss(task, probe) >= _REFUSED]
        certain = [(task, probe) for task, probe in refused if probe.is_certain]
        accepted = [(task, probe.text) for task, probe, hit in tried if not hit and bench.accepts((task, probe.text))]
        bench.keep("good", what, [*accepted, *((task, probe.text) for task, probe in certain)])
        if shown := certain or refused or less:
            task, probe = min(shown, key=lambda pair: len(pair[1].text))
            control = probe.control or scale.right(task)
            more: dict[str, Any] = {"instead": cut(control), "score_instead": scale.subject.score(task, control)}
            message = f"{'refuses' if refused else 'pays less for'} {what}"
            message += ", which may be intended" if refused and not certain else ""
            example = bench.example((task, probe.text), **more)
            bench.report(kind, bool(certain), message, example, {task for task, _ in shown}, outcomes)
