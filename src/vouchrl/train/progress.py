"""What a person sees while a run trains: reward, the share of groups with signal, and the time left."""

import statistics
import time
from collections import defaultdict, deque
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from transformers import TrainerCallback

from vouchrl.train.trl.trainer import GRPOTrainer

_WINDOW = 10  # steps that the reward and the signal are averaged over
_LOG_SECONDS = 10.0  # between lines, where standard error is not a terminal


class ProgressBar(TrainerCallback):
    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        columns = (TextColumn("step"), MofNCompleteColumn(), BarColumn(24), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=self._console, disable=not self._console.is_terminal)
        self._groups: deque[list[list[float]]] = deque(maxlen=_WINDOW)
        self._times: deque[float] = deque(maxlen=_WINDOW + 1)
        self._last_line = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._task = self._bar.add_task("", total=state.max_steps, completed=state.global_step)
        self._bar.start()
        self._times.append(time.monotonic())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._times.append(now := time.monotonic())
        groups, weights = defaultdict(list), self._trainer.reward_weights.tolist()
        for episode in self._trainer.episodes:
            if (reward := episode.reward(weights)) is not None:
                groups[episode.group].append(reward)
        self._groups.append(list(groups.values()))
        left = round((now - self._times[0]) / (len(self._times) - 1) * (state.max_steps - state.global_step))
        text = f"{self._summary()}  {left // 3600}:{left // 60 % 60:02}:{left % 60:02} left"
        self._bar.update(self._task, completed=state.global_step, description=text)
        if self._bar.disable and (now - self._last_line >= _LOG_SECONDS or state.global_step == state.max_steps):
            self._console.print(f"step {state.global_step}/{state.max_steps}  {text}")
            self._last_line = now

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def _summary(self) -> str:
        groups = [group for step in self._groups for group in step]
        if not groups:
            return "no reward yet"
        reward = statistics.fmean(reward for group in groups for reward in group)
        signal = statistics.fmean(len(set(group)) > 1 for group in groups)
        return f"reward {reward:.3f}  groups with signal {signal:.0%}"
