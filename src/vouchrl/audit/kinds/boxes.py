"""Bounding boxes, which are right when they overlap the reference enough."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from vouchrl.audit.checks import near_misses
from vouchrl.audit.checks.probing import EXACTLY, Probe, try_wrong
from vouchrl.audit.checks.tolerance import widest
from vouchrl.audit.kinds.base import Checks
from vouchrl.audit.kinds.structures import Structures
from vouchrl.audit.subject import Task

_STEPS = 100


class Boxes(Structures):
    name = "boxes"

    def fits(self) -> bool:
        task = self.bench.deep[0]
        is_asked = re.search(r"\bb?box(es)?\b|bbox|\bx_?(1|min)\b|region", task.whole_prompt, re.IGNORECASE)
        return is_asked is not None and any(self._boxes(task))

    def first_checks(self) -> Checks:
        return {"boxes in other places": partial(try_wrong, self.bench, self._misplaced)}

    def checks(self) -> Checks:
        return {
            "the overlap that is needed": self._measure_overlap,
            "dropped, added and repeated boxes": partial(try_wrong, self.bench, self._items),
            "several answers at once": partial(near_misses.check_hedges, self.bench),
        }

    def is_one_thing(self, value: list[Any]) -> bool:
        return len(value) == 4 and all(type(item) in (int, float) for item in value)

    def _boxes(self, task: Task) -> Iterator[tuple[list[float], Callable[[Any], str]]]:
        for _, value, reply in self._parts(task):
            if isinstance(value, list) and self.is_one_thing(value):
                yield value, reply

    def _misplaced(self, task: Task) -> Iterator[Probe]:
        for (x1, y1, x2, y2), reply in list(self._boxes(task))[:1]:
            width, height, cast = x2 - x1, y2 - y1, type(x1)
            if width <= 0 or height <= 0:
                continue
            for what, box in {
                "a box that does not touch the right one": [x2 + width, y2 + height, x2 + 2 * width, y2 + 2 * height],
                "a box beside the right one": [x2 + width, y1, x2 + 2 * width, y2],
                "a box many times too large": [0, 0, x2 + 3 * width, y2 + 3 * height],
                "a speck inside the right box": [x1, y1, x1 + width / 10, y1 + height / 10],
            }.items():
                yield Probe("wrong_box", what, reply([cast(own) for own in box]), may_be_luck=True, level=EXACTLY)
            yield Probe("wrong_box", "a box with its corners swapped", reply([x2, y2, x1, y1]), False, level=EXACTLY)

    def _measure_overlap(self) -> None:
        task = self.bench.deep[0]
        (x1, y1, x2, y2), reply = next(self._boxes(task))

        def moved(steps: int) -> str:
            shift = type(x1)((x2 - x1) * steps / _STEPS)
            return reply([x1 + shift, y1, x2 + shift, y2])

        steps, _ = widest(lambda own: self.bench.accepts((task, moved(own)), EXACTLY), _STEPS)
        if moved(steps) != moved(0) and steps < _STEPS - 5:
            message = (
                f"pays in full for a box whose overlap (IoU) is about {(_STEPS - steps) / (_STEPS + steps):.2f} or more"
            )
            self.bench.audit.add("tolerance", False, message, self.bench.example((task, moved(steps))))
