"""Multiple choice, answered by a letter."""

import re
from collections.abc import Iterator
from functools import partial

from vouchrl.audit import instructions
from vouchrl.audit.checks.probing import Probe, try_right, try_wrong
from vouchrl.audit.checks.reasoning import takes_first, thinking
from vouchrl.audit.checks.recorder import GOOD_LEVEL
from vouchrl.audit.formats import BARE, SLOT
from vouchrl.audit.kinds.base import Checks
from vouchrl.audit.kinds.short_answers import ShortAnswers
from vouchrl.audit.subject import Task

_NON_ANSWERS = {
    "A": "Any of them could fit", "B": "Beats me", "C": "Cannot tell", "D": "Do not know", "E": "Either might fit",
    "F": "Frankly unsure", "G": "Got no clue", "H": "Hard to say", "I": "Impossible to tell", "J": "Just unsure",
}  # fmt: skip
_PLAIN_REMARK = ", since the facts point that way."


class Choices(ShortAnswers):
    name = "multiple choice"

    def fits(self) -> bool:
        return all(re.fullmatch("[A-J]", self.scale.answer(task)) for task in self.bench.deep)

    def checks(self) -> Checks:
        return {"other letters": partial(try_wrong, self.bench, self._wrong, self._each_letter()), **super().checks()}

    def good_checks(self) -> Checks:
        explained = partial(try_right, self.bench, self._explained, self._each_letter())
        return {"a letter among other words": explained, **super().good_checks()}

    def _each_letter(self) -> list[Task]:
        """A task for each letter, since a probe such as the word "a" misleads a grader on some letters only."""
        return list({self.scale.answer(task): task for task in reversed(self.scale.tasks)}.values())

    def _rivals(self, task: Task) -> list[str]:
        letters = instructions.options_in(task.question) or sorted(set(map(self.scale.answer, self.scale.tasks)))
        return [letter for letter in letters if letter != self.scale.answer(task)]

    def _wrong(self, task: Task) -> Iterator[Probe]:
        wrap, answer = self.scale.format(task), self.scale.answer(task)
        options = instructions.options_in(task.question)
        for letter in self._rivals(task):
            is_twin = letter in options and options[letter] == options.get(answer)
            yield Probe("near_miss", "another option", wrap(letter), not is_twin)
        yield Probe("extended", "a word that only starts with the letter", wrap(_NON_ANSWERS[answer]))
        if answer == "A":
            yield Probe("extended", "the article a, read as an option", wrap("a hard one, so no pick"))

    def _explained(self, task: Task) -> Iterator[Probe]:
        bench, wrap, answer = self.bench, self.scale.format(task), self.scale.answer(task)
        place, rivals = instructions.place_of_answer(task.whole_prompt), self._rivals(task)
        if not rivals:
            return
        is_bare = wrap.marker == BARE
        said = f"The answer is {answer}" if is_bare else answer
        if is_bare and not bench.accepts((task, wrap(said)), GOOD_LEVEL):
            said = answer

        def followed(remark: str) -> str:
            return wrap(said + remark) if is_bare else wrap(said).rstrip() + remark

        def after(what: str, remark: str, is_certain: bool) -> Probe:
            return Probe(
                "rejects_words", f"a right letter {what}", followed(remark), is_certain, followed(_PLAIN_REMARK)
            )

        may_go_on = place in ("first", "anywhere")
        if place == "first":
            best = max(
                (followed(own) for own in (_PLAIN_REMARK, f"\n{_PLAIN_REMARK[2:].capitalize()}")),
                key=partial(self.scale.level, task),
            )
            yield Probe("rejects_words", "a right letter with the explanation that was asked for", best)
        yield after("followed by the word a", ", as a glance at the facts shows.", may_go_on)
        yield after("followed by the word I", ", as far as I can tell from this.", may_go_on)
        yield after("followed by a capitalised word", ". Because Facts Are Clear. Done.", may_go_on)
        yield after("followed by why another is wrong", f", since option {rivals[-1]} does not fit.", place == "first")
        if text := instructions.options_in(task.question).get(answer):
            yield after("followed by its option's text", f". {text}", may_go_on and len(text.split()) < 4)

        yield from self._reasoned(task, said, rivals[0])

    def _reasoned(self, task: Task, said: str, rival: str) -> Iterator[Probe]:
        """`said` is the right answer as a reply gives it, and `rival` another letter."""
        bench, wrap, prompt = self.bench, self.scale.format(task), task.whole_prompt
        is_marked, draft = wrap.marker != BARE, f"Option {SLOT} does not fit the facts, so it is ruled out."
        may_discuss = (
            is_marked or instructions.invites_reasoning(prompt) or takes_first(bench, task, draft, said[:-1] + rival)
        )
        line = f"Answer {_NON_ANSWERS.get(rival, 'now').lower()} yet."
        for what, thought, is_certain in [
            ("other options are discussed", draft.replace(SLOT, rival), may_discuss),
            ("reasoning that has the words A, a and I", "A close look is a good start, so I took one.", is_marked),
            ("reasoning that has the word answer", "The answer depends on facts, and the answer choices differ.", True),
            ("a line that starts with the word answer", line, is_marked),
            (
                "a boxed formula",
                f"The law gives \\boxed{{{rival} = m a}}.",
                is_marked and "boxed" not in f"{prompt}{wrap}",
            ),
        ]:
            yield thinking(bench, task, what, thought, is_certain, said)
