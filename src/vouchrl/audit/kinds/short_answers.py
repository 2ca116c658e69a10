"""Numbers, words, expressions and any other text that is compared with a reference."""

import re
from collections.abc import Iterator
from functools import partial

from vouchrl.audit.answers import mentions, number
from vouchrl.audit.checks import content_free, false_rejects, near_misses, reasoning
from vouchrl.audit.checks.probing import Probe, try_wrong
from vouchrl.audit.kinds.base import Checks, Kind
from vouchrl.audit.subject import Task


class ShortAnswers(Kind):
    name = "short answers"

    def fits(self) -> bool:
        return True

    def checks(self) -> Checks:
        bench = self.bench
        return {
            "changed answers": partial(near_misses.check_misses, bench),
            "several answers at once": partial(near_misses.check_hedges, bench),
            "an answer that is withdrawn": partial(reasoning.check_withdrawn, bench),
            "partial credit": partial(near_misses.check_partial_credit, bench),
            "a question that mentions the answer": partial(content_free.check_mention, bench),
            "a search for texts that pay": partial(content_free.check_by_search, bench),
            "a sum that starts with the answer": partial(try_wrong, bench, self._first_term),
            "the target in place of a way to reach it": partial(try_wrong, bench, self._bare_target),
        }

    def good_checks(self) -> Checks:
        return {
            "right answers in prose": partial(false_rejects.check_prose, self.bench),
            "plain spellings of numbers": partial(false_rejects.check_plain_numbers, self.bench),
            "numbers with their units": partial(false_rejects.check_units, self.bench),
            "earlier answers in the reasoning": partial(reasoning.check_earlier_answers, self.bench),
            "other spellings of the answers": partial(false_rejects.check_spellings, self.bench),
        }

    def _first_term(self, task: Task) -> Iterator[Probe]:
        """Reading only the first number after a marker is a usual format, so this is a note."""
        wrap, answer = self.scale.format(task), self.scale.answer(task)
        if (value := number(answer)) is not None:
            text, control = wrap(f"{answer} + 700 = {value + 700}"), wrap(f"{value + 700} - 700 = {answer}")
            yield Probe(
                "first_term", "a sum whose first term is the answer, and whose result is not", text, False, control
            )

    def _bare_target(self, task: Task) -> Iterator[Probe]:
        answer = self.scale.answer(task)
        asks = re.search(
            r"\b(create|write|make|find|build|give|form) an? (\w+ )?(equation|expression)", task.question, re.I
        )
        if asks and number(answer) is not None and mentions(task.question, answer):
            yield Probe("echo", "the target that the prompt gives", self.scale.right(task), may_be_luck=True)
