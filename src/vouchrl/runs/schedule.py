"""Which tasks a recipe poses under `[sampling] refill` and `rest`. Training, resuming and `verify` all derive it here.

A batch of `n` groups is played in rounds. The first has groups 0 to `n - 1`. A group `g` without signal is replaced in
the next round by the group `g + n`, and the last group in each of the `n` places is trained on.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vouchrl.core.episode import Score, weighted_reward
from vouchrl.core.seeds import derive_seed, training_seed
from vouchrl.runs.advantages import is_tied, term_weights
from vouchrl.runs.ledger import Row, read_steps
from vouchrl.runs.plans import MOST_ROUNDS, Plan, groups_of, origin, refill_of, rest_of
from vouchrl.runs.task_order import TaskOrder

Tasks = dict[int, int]
"""The task of each group, by the group's number."""

BIASED_BY_REST = "sampling.rest poses settled tasks less often, so the training reward is not the mean over the data"


def without_signal(
    episodes: Iterable[tuple[int, Mapping[str, Score]]], weights: Mapping[str, float], settings: Mapping[str, Any]
) -> set[int]:
    """The groups whose rewards all tie, given each episode's group and scores. `settings` are `trl.GRPOConfig`'s."""
    # This aggregation normalises each term apart, so terms that differ give an advantage even if their sums tie.
    is_by_term = settings["multi_objective_aggregation"] == "normalize_then_sum"
    values: dict[int, dict[str, set[Score]]] = defaultdict(lambda: defaultdict(set))
    for group, scores in episodes:
        terms = {name: scores.get(name) for name, weight in weights.items() if weight}
        total = {"": weighted_reward(map(scores.get, weights), list(weights.values()))}
        for name, value in (terms if is_by_term and terms else total).items():
            values[group][name].add(value)
    return {group for group, own in values.items() if all(map(is_tied, own.values()))}


def tied_groups(rows: Iterable[Row], plan: Plan) -> set[int]:
    return without_signal(((row["group"], row["scores"]) for row in rows), term_weights(plan), plan["grpo"])


def rounds_of(rows: list[Row], plan: Plan) -> list[list[Row]]:
    """A batch's episodes, as they were played and graded together."""
    if not refill_of(plan):
        return [rows]
    rounds = defaultdict(list)
    for row in rows:
        rounds[row["group"] // groups_of(plan)].append(row)
    return [rounds[number] for number in sorted(rounds)]


def trained_of(rows: list[Row], plan: Plan) -> list[Row]:
    """The episodes of a batch that were not replaced, in the order in which they are trained on."""
    if not refill_of(plan):
        return rows
    count, played = groups_of(plan), {row["group"] for row in rows}
    return sorted((row for row in rows if row["group"] + count not in played), key=lambda row: row["group"] % count)


class Schedule:
    """Gives each round its tasks. Batches have to be asked for in the order in which they are played.

    `count` is how many tasks there are, or None where each seed is a task.
    """

    def __init__(self, seed: int, count: int | None, refill: int = 0, rest: int = 0) -> None:
        self._seed, self._count, self.refill, self.rest = seed, count, refill, rest
        self._ties: dict[int, int] = {}  # for each task, how many of its latest groups in a row had no signal
        self._turns_off: dict[int, int] = {}
        self._spare: list[int] = []
        self._passes = self._batch = self._groups = 0
        self._posed: set[int] = set()

    @classmethod
    def of(cls, plan: Plan, count: int | None) -> "Schedule":
        if not 0 <= min(refill_of(plan), rest_of(plan)) <= max(refill_of(plan), rest_of(plan)) <= MOST_ROUNDS:
            raise ValueError("sampling.refill or sampling.rest is out of range")
        return cls(plan["grpo"]["seed"], count, refill_of(plan), rest_of(plan))

    @classmethod
    def after(cls, run: Path, plan: Plan) -> "Schedule":
        """The schedule as the run's ledger leaves it."""
        schedule = cls.of(plan, plan["env"]["training_tasks"])
        if schedule._count is not None and (schedule.refill or schedule.rest):
            order = TaskOrder(plan, schedule._count)
            for rows in (rows for step in read_steps(run, origin(plan)) for rows in step.batches()):
                schedule.whole_batch(batch := rows[0]["batch"], order.rows(batch), tied_groups(rows, plan))
        return schedule

    def first_round(self, batch: int, due: Sequence[int]) -> Tasks:
        """`due` has each group's task in the data's own order. Another takes the place of one that is resting."""
        self._batch, self._groups = batch, len(due)
        kept = {group: task for group, task in enumerate(due) if self._count and not self._sits_out(task)}
        self._posed = set(kept.values())
        return {group: kept[group] if group in kept else self._another(group) for group in range(len(due))}

    def next_round(self, played: Tasks, tied: Collection[int]) -> Tasks:
        """What follows the round `played`, whose groups without signal are in `tied`. It is empty if nothing does."""
        for group, task in played.items() if self.rest else ():
            ties = self._ties[task] = min(self._ties.get(task, 0) + 1, self.rest) if group in tied else 0
            self._turns_off[task] = min(4**ties, self.rest) if ties else 0
        later = [group + self._groups for group in played if group in tied and group // self._groups < self.refill]
        return {group: self._another(group) for group in later}

    def whole_batch(self, batch: int, due: Sequence[int], tied: Collection[int]) -> Tasks:
        """The tasks of all the rounds of a batch whose groups without signal are known."""
        every, tasks = Tasks(), self.first_round(batch, due)
        while tasks:
            every, tasks = every | tasks, self.next_round(tasks, tied)
        return every

    @property
    def resting_share(self) -> float:
        return sum(map(bool, self._turns_off.values())) / (self._count or 1)

    def _sits_out(self, task: int) -> bool:
        if turns := self._turns_off.get(task, 0):
            self._turns_off[task] -= 1
        return turns > 0

    def _another(self, group: int) -> int:
        """The next task of a second order of the data, leaving out those that rest or that this batch has had."""
        if self._count is None:
            return training_seed(self._seed, self._batch, group)
        if len(self._posed) == self._count:
            self._posed.clear()
        while True:
            if not self._spare:
                twister = np.random.RandomState(derive_seed(self._seed, "spare", self._passes) % 2**32)
                self._spare, self._passes = twister.permutation(self._count).tolist(), self._passes + 1
            if (task := self._spare.pop()) not in self._posed and not self._sits_out(task):
                self._posed.add(task)
                return task
