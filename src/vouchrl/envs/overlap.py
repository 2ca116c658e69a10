"""Grading the replies that have ended while the others are still being sampled."""

import itertools
import queue
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from vouchrl.core.episode import Episode, Policy

Grade = Callable[[list[int], Mapping[str, Any]], None]
"""Scores the episodes in these places, and logs through these hooks."""
Unit = Literal["reply", "group", "reply in order"]
"""The last waits for all earlier replies of the batch too, so that even a grader with state sees no difference."""


def reply_and_grade(
    episodes: Sequence[Episode], policy: Policy, grade: Grade, unit: Unit, hooks: Mapping[str, Any]
) -> None:
    """Have `policy` reply, and `grade` each `unit` as it ends, in one other thread and in a fixed order."""
    places, ready = {id(episode): place for place, episode in enumerate(episodes)}, queue.SimpleQueue[int | None]()
    units = [episode.group if unit == "group" else place for place, episode in enumerate(episodes)]
    left, logs, errors, lock = Counter(units), _Logs(), list[BaseException](), threading.Lock()
    waiting = dict.fromkeys(range(len(episodes)))

    def is_whole(place: int) -> bool:
        return not left[units[place]]

    def replied(ended: Sequence[Episode]) -> None:
        if errors:
            raise errors[0]
        left.subtract(units[places[id(episode)]] for episode in ended)
        due = itertools.takewhile(is_whole, waiting) if unit == "reply in order" else filter(is_whole, waiting)
        with lock:  # so that no call gets part of a group
            for place in list(due):
                ready.put(place)
                del waiting[place]

    def work() -> None:
        taken: list[int | None] = []
        try:
            while None not in taken:
                taken = [ready.get()]
                with lock:
                    taken += [ready.get() for _ in range(ready.qsize())]
                if (some := [place for place in taken if place is not None]) and not errors:
                    grade(some, logs.hooks(some))
        except BaseException as error:
            errors.append(error)

    (worker := threading.Thread(target=work, daemon=True)).start()
    try:
        policy.reply(episodes, replied)
    except BaseException as error:
        errors.append(error)
    ready.put(None)
    if all(isinstance(error, Exception) for error in errors):  # Ctrl-C does not wait for a grader
        worker.join()
    if errors:
        raise errors[-1]
    logs.release(hooks, len(episodes))


class _Logs:
    """Holds what graders log, to pass it on as if they had been called once on the whole batch."""

    def __init__(self) -> None:
        self._columns: dict[str, dict[int, Any]] = defaultdict(dict)
        self._metrics: dict[str, list[tuple[float, int]]] = defaultdict(list)

    def hooks(self, places: list[int]) -> dict[str, Callable[..., None]]:
        def log_extra(column: str, values: Sequence[Any]) -> None:
            own = self._columns[column]  # a pool's workers each log their share
            own.update(zip([place for place in places if place not in own], values, strict=False))

        def log_metric(name: str, value: float) -> None:
            self._metrics[name].append((value, len(places)))

        return {"log_extra": log_extra, "log_metric": log_metric}

    def release(self, hooks: Mapping[str, Any], count: int) -> None:
        for column, values in self._columns.items() if "log_extra" in hooks else ():
            hooks["log_extra"](column, [values.get(place) for place in range(count)])
        for name, parts in self._metrics.items() if "log_metric" in hooks else ():
            hooks["log_metric"](name, sum(value * size for value, size in parts) / sum(size for _, size in parts))
