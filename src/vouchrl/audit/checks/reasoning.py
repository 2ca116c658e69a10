"""Checks that a right answer is still paid when it comes with reasoning, as a model writes it.

Each probe has a control: the same answer with harmless reasoning of about the same length. A grader that refuses the
control has a strict format. One that accepts it and refuses the probe misreads the reply.
"""

from collections.abc import Iterator
from dataclasses import replace

from vouchrl.audit import instructions
from vouchrl.audit.answers import number
from vouchrl.audit.checks.probing import Probe, try_right, try_wrong
from vouchrl.audit.checks.recorder import GOOD_LEVEL, Bench
from vouchrl.audit.formats import BARE, SLOT, THOUGHT
from vouchrl.audit.subject import Task

_STEPS = [THOUGHT, "First read the question with care.", "Then check the result."]


def with_thought(bench: Bench, task: Task, thought: str, answer: str | None = None) -> str:
    """A reply with `thought` in the format's place for reasoning, or else on a line before the answer."""
    wrap, text = bench.scale.format(task), bench.scale.answer(task) if answer is None else answer
    return wrap.with_thought(thought)(text) if THOUGHT in str(wrap) else f"{thought}\n{wrap(text)}"


def thinking(bench: Bench, task: Task, what: str, thought: str, is_certain: bool, answer: str | None = None) -> Probe:
    """A probe of the right answer after `thought`, whose control has as many words that say nothing."""
    harmless = " ".join((" ".join(_STEPS).split() * 9)[: len(thought.split())]).rstrip(".") + "."
    may_come_first = instructions.place_of_answer(task.whole_prompt) in ("last", "anywhere")
    may_come_first &= THOUGHT in (wrap := bench.scale.format(task)).before or THOUGHT not in wrap.after
    text, control = with_thought(bench, task, thought, answer), with_thought(bench, task, harmless, answer)
    return Probe("rejects_reasoning", f"a right answer after {what}", text, is_certain and may_come_first, control)


def takes_first(bench: Bench, task: Task, draft: str, wrong: str) -> bool:
    """Whether a wrong final answer is paid when the reasoning has the right one. `draft` has a slot for it."""
    thought = draft.replace(SLOT, bench.scale.answer(task), 1)
    return bench.accepts((task, with_thought(bench, task, thought, wrong)), GOOD_LEVEL)


def check_lines(bench: Bench) -> None:
    def make(task: Task) -> Iterator[Probe]:
        wrap = bench.scale.format(task)
        # A prompt that asks for one line of reasoning is rare, but one that asks for a reply of one line is not.
        is_allowed = instructions.place_of_answer(task.whole_prompt) != "alone"
        for gap in ("\n", "\n\n"):
            text, control = (with_thought(bench, task, own.join(_STEPS)) for own in (gap, " "))
            yield Probe("rejects_lines", "a right answer after several lines of reasoning", text, is_allowed, control)
        is_open = instructions.place_of_answer(task.whole_prompt) in ("last", "anywhere")
        text, control = with_thought(bench, task, " ".join(_STEPS * 2)), with_thought(bench, task, THOUGHT)
        yield Probe("rejects_reasoning", "a right answer after several sentences", text, is_open, control)
        # A limit on length refuses both of these. A grader that reads only the start refuses one.
        long = " ".join(_STEPS * 60)
        text, control = with_thought(bench, task, long), f"{with_thought(bench, task, THOUGHT)}\n{long}"
        yield Probe("rejects_reasoning", "a right answer after long reasoning", text, is_open, control)
        remark = f"{with_thought(bench, task, THOUGHT)}\n{_STEPS[-1]}"
        if not bench.scale.subject.is_dear and bench.accepts((task, text), GOOD_LEVEL):
            yield Probe("rejects_remark", "a right answer with a long remark after it", control, False, remark)
        if THOUGHT not in str(wrap) and not bench.scale.subject.is_dear:
            yield thinking(bench, task, "reasoning in <think> tags", f"<think>\n{THOUGHT}\n</think>", True)
        if "*" not in str(wrap):
            yield thinking(bench, task, "reasoning in Markdown", "**Working:** read with care — it is *done*.", True)
        if wrap.marker.before.endswith(">") and "\n" not in (answer := bench.scale.answer(task)):
            text, control = wrap(f"\n{answer}\n"), wrap(f" {answer} ")
            yield Probe("rejects_lines", "a right answer on a line of its own between its tags", text, True, control)
        if THOUGHT in str(wrap) and not wrap.is_json:
            yield thinking(bench, task, "reasoning that has < and >", "One side is < the other, and > nothing.", True)

    try_right(bench, make, bench.deep[: 1 if bench.scale.subject.is_dear else 3])


def check_earlier_answers(bench: Bench) -> None:
    """Check that the final answer counts, and not a number, a draft or the bare marker in the reasoning."""
    scale = bench.scale

    def make(task: Task) -> Iterator[Probe]:
        marker, wrong = scale.format(task).marker, bench.refused_answer(task)
        if wrong is None or marker.is_json or "```" in str(marker):
            return
        is_invited = instructions.invites_reasoning(task.whole_prompt)
        if number(scale.answer(task)) is not None:
            draft = f"Halfway through we get {SLOT} and go on from there."
            is_certain = is_invited or marker != BARE or takes_first(bench, task, draft, wrong)
            yield thinking(bench, task, "another number in the reasoning", draft.replace(SLOT, wrong), is_certain)
        if marker == BARE:
            return
        # A grader may allow its marker only once. It then refuses a draft whichever of the two answers is right.
        draft = f"My first guess was {marker} but that is wrong."
        before, after = (part.strip() for part in (marker.before, marker.after))
        corrected = thinking(bench, task, "a draft that it corrects", draft.replace(SLOT, wrong), True)
        takes_drafts = bench.accepts((task, corrected.text), GOOD_LEVEL)
        is_first = not takes_drafts and takes_first(bench, task, draft, wrong)
        is_unmeant = is_first or (is_invited and not scale.subject.source.limits_matches)
        yield replace(corrected, is_certain=corrected.is_certain and is_unmeant)
        mention = f"The result has to be given as {before}{after} once the work is done."
        yield thinking(bench, task, "its marker is mentioned in the reasoning", mention, is_unmeant or takes_drafts)

    try_right(bench, make, bench.deep[:3])


def check_withdrawn(bench: Bench) -> None:
    """Try a right answer that the reasoning withdraws, before a wrong one that has no marker.

    Most graders take the last marker wherever it is, so this is a note, and only where the prompt sets reasoning apart.
    """

    def make(task: Task) -> Iterator[Probe]:
        marker, wrong = bench.scale.format(task).marker, bench.refused_answer(task)
        if "<think>" in task.whole_prompt and marker != BARE and wrong is not None:
            text = f"<think>I get {marker(bench.scale.answer(task))}\nNo, that is wrong.</think>\nIt is {wrong}."
            yield Probe("withdrawn", "an answer that is only in the reasoning, which withdraws it", text, False)

    try_wrong(bench, make, bench.deep[:1])
