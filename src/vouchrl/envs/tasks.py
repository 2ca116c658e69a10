"""The `tasks` OpenEnv server: label one synthetic issue title, in one turn."""

import random
from typing import Any

from openenv.core import env_server
from pydantic import Field

from vouchrl.envs.task_bank import INSTRUCTION, LABELS, Task, task


class TaskAction(env_server.Action):
    label: str = Field(examples=list(LABELS))


class TaskObservation(env_server.Observation):
    instruction: str = ""
    title: str = ""


class TaskEnvironment(env_server.Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self) -> None:
        super().__init__()
        self._task: Task | None = None
        self._steps = 0

    def reset(self, seed: int | None = None, episode_id: str | None = None, split: str = "train") -> TaskObservation:
        self._task, self._steps = task(random.getrandbits(31) if seed is None else seed, split), 0
        return TaskObservation(instruction=INSTRUCTION, title=self._task.title)

    def step(self, action: TaskAction, timeout_s: float | None = None) -> TaskObservation:
        posed, self._task = self._task, None
        self._steps += 1
        return TaskObservation(reward=posed.reward(action.label) if posed else 0.0, done=True)

    @property
    def state(self) -> Any:
        return env_server.State(step_count=self._steps)


def create_app() -> Any:
    return env_server.create_app(
        TaskEnvironment, TaskAction, TaskObservation, env_name="tasks", max_concurrent_envs=256
    )
