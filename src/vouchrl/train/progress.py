"""The progress bar: each reward, the length, the share of groups with signal, and the time left."""

import statistics
import time
from collections import defaultdict, deque
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from transformers import TrainerCallback

from vouchrl.core.episode import Episode
from vouchrl.runs.advantages import is_tied
from vouchrl.train.trl.trainer import GRPOTrainer

_WINDOW = 10  # steps that the figures are averaged over
_LOG_SECONDS = 10.0  # between lines, where standard error is not a terminal


class ProgressBar(TrainerCallback):
    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        columns = (
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(24),
            TextColumn("{task.description}", markup=False),
        )
        self._bar = Progress(*columns, console=self._console, disable=not self._console.is_terminal)
        self._groups: deque[list[list[float]]] = deque(maxlen=_WINDOW)
        self._figures: deque[list[tuple[str, float]]] = deque(maxlen=_WINDOW)
        self._times: deque[float] = deque(maxlen=_WINDOW + 1)
        self._last_line = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._task = self._bar.add_task("", total=state.max_steps, completed=state.global_step)
        self._bar.start()
        self._times.append(time.monotonic())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._times.append(now := time.monotonic())
        groups, weights = defaultdict(list), self._trainer.reward_weights.tolist()
        for episode in self._episodes:
            if (reward := episode.reward(weights)) is not None:
                groups[episode.group].append(reward)
        self._groups.append(list(groups.values()))
        self._figures.append(self._figures_of_step())
        left = round((now - self._times[0]) / (len(self._times) - 1) * (state.max_steps - state.global_step))
        text = f"{self._summary()}  {left // 3600}:{left // 60 % 60:02}:{left % 60:02} left"
        self._bar.update(self._task, completed=state.global_step, description=text)
        if self._bar.disable and (now - self._last_line >= _LOG_SECONDS or state.global_step == state.max_steps):
            self._console.print(f"step {state.global_step}/{state.max_steps}  {text}")
            self._last_line = now

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    @property
    def _episodes(self) -> list[Episode]:
        rollouts = self._trainer.env_rollouts
        return (rollouts.rounds[0] if rollouts else []) or self._trainer.episodes  # a resume restores only these

    def _figures_of_step(self) -> list[tuple[str, float]]:
        episodes, checked = self._episodes, self._trainer.run_session.metrics.get("check_reward")
        terms = [pair for episode in episodes for pair in episode.scores.items() if len(episode.scores) > 1]
        figures = [*terms, ("check", checked), *(("length", sum(episode.mask)) for episode in episodes)]
        if (rollouts := self._trainer.env_rollouts) and rollouts.schedule.refill:
            figures.append(("groups replaced", len({episode.group for own in rollouts.rounds[1:] for episode in own})))
        return [(name, value) for name, value in figures if value is not None]

    def _summary(self) -> str:
        groups = [group for step in self._groups for group in step]
        if not groups:
            return "no reward yet"
        reward = statistics.fmean(reward for group in groups for reward in group)
        signal = statistics.fmean(not is_tied(group) for group in groups)
        values = defaultdict(list)
        for name, value in (pair for step in self._figures for pair in step):
            values[name].append(value)
        length = statistics.fmean(values.pop("length"))
        terms = "".join(f"  {name} {statistics.fmean(own):.3f}" for name, own in values.items())
        rollouts = self._trainer.env_rollouts
        terms = " (biased by rest)" * bool(rollouts and rollouts.schedule.rest) + terms
        return f"reward {reward:.3f}{terms}  length {length:.1f}  groups with signal {signal:.0%}"
