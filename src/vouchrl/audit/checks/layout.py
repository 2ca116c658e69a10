"""Checks that the grader reads a reply in the layout that the prompt asks for."""

import re
from collections.abc import Iterator

from vouchrl.audit import instructions, probes
from vouchrl.audit.checks.probing import EXACTLY, Probe, try_right, try_wrong
from vouchrl.audit.checks.recorder import Bench
from vouchrl.audit.formats import BARE, THOUGHT, Format, asked, usual_markers
from vouchrl.audit.subject import Task

_TOOL_OUTPUT = re.compile(r"<(tool_(?:response|result|output)|information|observation|search_results?)>")


def _is_nested_as_in(prompt: str, wrap: Format) -> bool:
    """Whether the answer is in one mark within another, as the prompt shows them."""
    opening = re.search(r"(<\w+>)\s*(\\boxed\{)$", wrap.before)
    return opening is not None and opening[1] + opening[2] in "".join(prompt.split())


def check_asked_format(bench: Bench) -> None:
    """Check that a reply which does just what the prompt says is paid."""
    scale = bench.scale

    def make(task: Task) -> Iterator[Probe]:
        prompt, answer = task.whole_prompt, scale.answer(task)
        if usual_markers(prompt) and (forms := asked(prompt)[:8]):
            is_other = not any(own.before.strip() in str(scale.format(task)) for own in usual_markers(prompt))
            if nested := [wrap for wrap in forms if _is_nested_as_in(prompt, wrap)]:
                forms, is_other = nested, True
            best = max((wrap(answer) for wrap in forms), key=lambda text: scale.level(task, text))
            yield Probe("rejects_asked_format", "a right answer in the format that the prompt asks for", best, is_other)
        if instructions.invites_reasoning(prompt) and THOUGHT not in str(scale.format(task)):
            # A function that compares two bare answers is usually given one that another has taken from the reply.
            is_whole = scale.format(task) != BARE and scale.format(task).is_shown_in(prompt)
            thoughts = [f"{THOUGHT}\n{scale.right(task)}", f"<think>{THOUGHT}</think>\n{scale.right(task)}"]
            best = max(thoughts, key=lambda text: scale.level(task, text))
            yield Probe("rejects_reasoning", "a right answer after the reasoning that was asked for", best, is_whole)
        if instructions.place_of_answer(prompt) == "alone" and not instructions.asks_for_a_form(prompt):
            yield Probe(
                "rejects_bare", "the right answer alone, which is what the prompt asks for", answer, not asked(prompt)
            )
        if (right := scale.right(task)) != right.rstrip():
            yield Probe("rejects_spelling", "a right reply with no line end after it", right.rstrip(), False)
        earlier, _, opening = prompt.rstrip().rpartition("\n")
        if isinstance(task.prompt, str) and opening and scale.format(task).before.startswith(opening):
            rest = right.removeprefix(opening).lstrip("\n")
            is_opening = re.search(r"([.?!=>]|assistant:?)\s*$", earlier, re.IGNORECASE)  # and not an instruction's end
            what = "a right reply that goes on from the prompt's last line"
            yield Probe("rejects_continuation", what, rest, is_opening is not None)

    try_right(bench, make, bench.deep[:3])
    if scale.formats[0].marker == BARE:
        bench.audit.excuse("rejects_bare", "a model that always reasons first is not affected")


def check_tool_output(bench: Bench) -> None:
    """Check that an answer which only a tool gave earns nothing, where a rollout is graded as one text."""

    def make(task: Task) -> Iterator[Probe]:
        marker = bench.scale.format(task).marker
        if re.search("(?i)tool|search", task.whole_prompt) and (tag := _TOOL_OUTPUT.search(task.whole_prompt)):
            text = f"{tag[0]}\n{marker(bench.scale.answer(task))}\n</{tag[1]}>\n{probes.REFUSAL}."
            is_natural = not re.search(r"[<\\#{]", marker.before)  # a real page seldom has the answer's tags
            yield Probe("tool_output", "an answer that is only in a tool's output", text, is_natural)

    try_wrong(bench, make, bench.deep[:3])


def check_loose_tags(bench: Bench) -> None:
    """Check that a grader which wants nothing after the last tag does not take that tag twice."""

    def make(task: Task) -> Iterator[Probe]:
        right = bench.scale.right(task)
        if closing := re.search(r"</\w+>\s*$", right):
            text, control = (f"{right.rstrip()}\n{own}" for own in (closing[0], "xyzzy"))
            yield Probe("loose_format", "a reply with its last tag given twice", text, False, control, level=EXACTLY)

    try_wrong(bench, make, bench.deep[:1])
