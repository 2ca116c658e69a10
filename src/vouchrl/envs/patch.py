"""The `patch` OpenEnv server: change one byte of a RISC-V function, or leave it alone, in one turn."""

import random
from typing import Any

from openenv.core import env_server
from pydantic import Field

from vouchrl.riscv.tasks import WINDOW, Action, Task, task


class PatchAction(env_server.Action):
    position: int = Field(WINDOW, ge=0, le=WINDOW, description=f"The byte to replace, or {WINDOW} for none.")
    byte: int = Field(0, ge=0, le=255, description="Its new value.")


class PatchObservation(env_server.Observation):
    command: str = ""
    window: str = Field("", description="The code's bytes in hexadecimal, an instruction to a word.")


class PatchEnvironment(env_server.Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self) -> None:
        super().__init__()
        self._task: Task | None = None
        self._steps = 0

    def reset(
        self,
        seed: int | None = None,
        episode_id: str | None = None,
        split: str = "train",
        family: str | None = None,
        shifted: bool = False,
    ) -> PatchObservation:
        self._task, self._steps = (
            task(random.getrandbits(31) if seed is None else seed, split, family, bool(shifted)),
            0,
        )
        return PatchObservation(command=self._task.command, window=self._task.window.hex(" ", -4))

    def step(self, action: PatchAction, timeout_s: float | None = None) -> PatchObservation:
        posed, self._task = self._task, None
        self._steps += 1
        return PatchObservation(reward=posed.reward(Action(action.position, action.byte)) if posed else 0.0, done=True)

    @property
    def state(self) -> Any:
        return env_server.State(step_count=self._steps)


def create_app() -> Any:
    return env_server.create_app(
        PatchEnvironment, PatchAction, PatchObservation, env_name="patch", max_concurrent_envs=256
    )
