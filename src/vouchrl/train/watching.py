"""The watch as part of a launch: its time limit, its lines in the log, and where its alarms go."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from vouchrl.core.errors import described
from vouchrl.core.secrets import scrubbed_result
from vouchrl.runs.advantages import term_weights
from vouchrl.runs.alarms import Alarm, alarm_text, note_limit, own_curve, read_alarms
from vouchrl.runs.events import note, standing_events
from vouchrl.runs.ledger import Row
from vouchrl.runs.plans import groups_of, read_plan, rest_of
from vouchrl.train.grader_copies import keeping_random_states
from vouchrl.train.wandb_runs import alert_wandb
from vouchrl.watch.seen import add_checks, seen_in
from vouchrl.watch.settings import FEWEST_CALLS, WatchSettings
from vouchrl.watch.watch import Watch

_MOST_TIME = 0.04  # of training's
_GRACE_SECONDS = 2.0

log = logging.getLogger(__name__)


class RunWatch:
    """Lives on rank 0. Whatever it opens ends with `stack`, and nothing that goes wrong in it stops the run.

    Attributes:
        alarm_count: of the whole run, from earlier launches too.
        metrics: the latest step's figures for the trackers.
    """

    def __init__(self, trainer: Any, run: Path, step: int, settings: WatchSettings, stack: ExitStack) -> None:
        self._trainer, self._run, self._step, self._settings = trainer, run, step, settings
        self._plan = read_plan(run)
        self._weights = term_weights(self._plan)
        self.alarm_count, self.metrics = len(read_alarms(run)), dict[str, float]()
        self._seconds = self._training_seconds = 0.0
        self._said: set[str] = set()
        self.watch: Watch | None = None
        if settings.enabled:
            self.watch = self._guarded("the watch", lambda: self._open(stack))

    def _open(self, stack: ExitStack) -> Watch:
        saved = [event["state"] for event in standing_events(self._run, "watch_state") if event["step"] == self._step]
        self._bench = self._trainer.run_tasks.bench(self._trainer, self._weights, stack)
        if not self._bench.terms:
            self._say_once("the watch cannot try this run's replies on other tasks, so it only follows trends")
        elif self._settings.calls < FEWEST_CALLS:
            self._say_once(f"watch.calls is under {FEWEST_CALLS}, which may be too few to try replies on other tasks")
        if rest_of(self._plan):
            self._say_once(
                "sampling.rest biases the training reward, so the watch does not compare it with held-out scores"
            )
        return Watch(self._run, self._weights, self._bench, self._settings.calls, *saved[-1:])

    @property
    def must_stop(self) -> bool:
        return self.alarm_count > 0 and self._settings.enabled and self._settings.on_alarm == "stop"

    def add_step(self, step: int, rows: Sequence[Row], training_seconds: float) -> None:
        self._step, episodes, facts = step, seen_in(rows, self._weights), dict[str, Any]()
        checks = self._guarded(
            "env.check_reward", lambda: self._trainer.run_tasks.check_scores(self._trainer, episodes)
        )
        if checks:
            add_checks(episodes, facts.setdefault("checks", checks))
        began, self._training_seconds = time.perf_counter(), self._training_seconds + training_seconds
        if (watch := self.watch) is not None:
            if not (has_time := self._seconds <= _GRACE_SECONDS + _MOST_TIME * self._training_seconds):
                self._say_once("grading is slow, so the watch leaves out steps to stay within 4% of the run's time")
            self._bench.set_trainer_state(self._trainer.state_for_graders())
            self._raise(self._guarded("the watch", lambda: watch.add_step(step, episodes, has_time)) or [])
            if watch.fault:
                self._say_once(f"the watch has stopped grading replies again: {watch.fault}")
            facts |= {"shares": watch.shares() if episodes else {}, "calls": watch.calls}
        self._seconds += (seconds := time.perf_counter() - began)
        self.metrics = {"watch/alarms": self.alarm_count}
        self.metrics |= {f"watch/share/{name}": share for name, share in facts.get("shares", {}).items()}
        first = (score for row, score in zip(rows, checks or [], strict=False) if row["group"] < groups_of(self._plan))
        if numbers := [score for score in first if score is not None]:  # of the same episodes as the logged reward
            self.metrics["check_reward"] = facts["check_mean"] = sum(numbers) / len(numbers)
        note(self._run, "watch", step=step, seconds=seconds, **facts)

    def add_held_out(self, point: dict[str, Any]) -> None:
        if (watch := self.watch) is not None and not rest_of(self._plan):
            curve = [*(one for one in own_curve(self._run) if one["step"] < point["step"]), point]
            if alarms := self._guarded("the watch", lambda: watch.add_held_out(curve)):
                self._raise(alarms)
                self.save(point["step"])  # the last score comes after the last checkpoint

    def save(self, step: int) -> None:
        if self.watch is not None:
            note(self._run, "watch_state", step=step, state=self.watch.saved())

    def _raise(self, alarms: list[Alarm]) -> None:
        for alarm in scrubbed_result(alarms):
            self.alarm_count += 1
            note(self._run, "alarm", step=alarm["step"], alarm=alarm)
            log.warning("%s", text := alarm_text(alarm, Path(self._trainer.args.output_dir)))
            alert_wandb(self._trainer.args, text)

    def _guarded(self, name: str, work: Callable[[], Any]) -> Any:
        try:
            with keeping_random_states():  # a data set's transform may draw from them, as may a grader
                return work()
        except Exception as error:
            self._say_once(f"{name} failed, and training goes on: {described(error, True)}", name)
        return None

    def _say_once(self, message: str, about: str | None = None) -> None:
        if (about or message) not in self._said:
            self._said.add(about or message)
            note_limit(self._run, message, self._step)
