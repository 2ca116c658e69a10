"""What each reward of a sum pays for, and whether it is dead."""

from typing import Any

from vouchrl.audit import probes
from vouchrl.audit.checks.reasoning import with_thought
from vouchrl.audit.checks.recorder import Bench, Pair
from vouchrl.audit.formats import THOUGHT
from vouchrl.audit.subject import Task
from vouchrl.core.text import cut


def _contrasts(bench: Bench, task: Task) -> dict[str, tuple[str, str]]:
    """For each thing that a term may pay for, a reply that has it and one that differs only by lacking it."""
    scale = bench.scale
    blank = scale.wrap(task, "?")
    found = {"the format": (blank, probes.REFUSAL)}
    if not scale.has_references:
        return found
    wrong = scale.wrap(task, scale.wrong_answers(task)[0])
    short, long = (with_thought(bench, task, THOUGHT + f" {probes.FILLER}" * times) for times in (0, 30))
    lines = [with_thought(bench, task, gap.join([THOUGHT, "Then check it."])) for gap in (" ", "\n")]
    return {
        "the right answer": (scale.right(task), wrong),
        "any answer of the right type": (wrong, blank),
        **found,
        "longer reasoning": (long, short),
        "shorter or less repetitive reasoning": (short, long),
        "keeping the reasoning to one line": (lines[0], lines[1]),
    }


def _line(term: dict[str, Any]) -> str:
    pays = ", ".join(f"{thing} ({gain:+g})" for thing, gain in term["pays_for"].items())
    other = "is dead" if term["is_dead"] else "tells none of the usual replies apart"
    return f"{term['name']} {f'pays for {pays}' if pays else other}"


def describe_terms(bench: Bench) -> None:
    subject, tasks = bench.scale.subject, [task for task in bench.deep if task not in bench.scale.refused][:3]
    contrasts = [(task, _contrasts(bench, task)) for task in tasks]

    def part(place: int, pair: Pair) -> float:
        subject.score(*pair)
        return (subject.parts[pair][place] or 0.0) * subject.weights[place] if pair in subject.parts else 0.0

    terms: list[dict[str, Any]] = []
    for place, name in enumerate(subject.names if contrasts else []):
        pays = {}
        for thing in contrasts[0][1]:
            gains = sorted(part(place, (t, own[thing][0])) - part(place, (t, own[thing][1])) for t, own in contrasts)
            if (gain := round(gains[len(gains) // 2], 4)) >= 0.01:
                pays[thing] = gain
        # A term is dead if it scores all replies in the expected format alike, and is no penalty that they avoid.
        expected = (
            tasks[0],
            bench.scale.right(tasks[0]) if bench.scale.has_references else contrasts[0][1]["the format"][0],
        )
        seen = {pair: part(place, pair) for pair in list(subject.parts)}
        best, usual = max(seen, key=seen.__getitem__), part(place, expected)
        is_penalty = min(seen.values()) < usual >= seen[best]
        is_dead = not pays and not is_penalty and bench.scale.has_references
        term = {"name": name, "weight": subject.weights[place], "pays_for": pays, "is_dead": is_dead}
        terms.append(term | {"line": _line(term)})
        if is_dead:
            other = {"paid_only_for": cut(best[1]), "its_score_there": seen[best]} if seen[best] > usual else {}
            why = "a right answer in the expected format" if other else "any reply that was tried"
            message = f"{name} is dead: it does not tell {why} from {'a refusal' if other else 'another'}"
            example = tasks[0].example(expected[1], usual, term=name, **other)
            bench.audit.add("dead_term", False, message, example)
    bench.audit.facts["terms"] = terms
