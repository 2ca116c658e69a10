"""Small OpenEnv servers: sound ones, and twins of them with one flaw each."""

import os
import random
import time
import uuid
from typing import ClassVar, Literal

FLAWS = {
    "ignores-seed": "seed",
    "seeds-only-once": "seed",
    "pays-after-end": "after_end",
    "reveals-then-pays": "leak",
    "leaks-in-a-field": "leak",
    "leaks-in-metadata": "leak",
    "leaks-in-the-text": "leak",
    "leaks-after-a-miss": "leak",
    "leaks-in-its-feedback": "leak",
    "pays-for-anything": "constant",
    "pays-thrice-for-anything": "constant",
    "pays-for-a-list": "constant",
    "shares-its-task": "isolation",
    "dies-on-long-text": "killed",
    "choice-is-always-b": "constant",
    "walk-pays-for-waiting": "no_progress",
    "walk-pays-for-pacing": "no_progress",
    "walk-never-ends": "unbounded",
    "walk-shows-the-way": "leak",
}
"""Each flaw, with the kind of finding that it must raise."""
SOUND = ["sums", "choice", "choice-quiz", "walk", "copying"]


def create_app(flaw):
    from openenv.core import env_server

    class Say(env_server.Action):
        text: str

    class Choose(env_server.Action):
        choice: Literal["A", "B", "C"]

    class Step(env_server.Action):
        way: Literal["left", "right", "stay"]

    class Seen(env_server.Observation):
        text: str = ""
        extra: str | None = None
        request_id: str = ""

    class Base(env_server.Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        steps, over, luck = 0, False, None

        @property
        def state(self):
            return env_server.State(episode_id="", step_count=self.steps)

        def seen(self, text, **more):
            self.over |= more.get("done", False)
            return Seen(text=text, request_id=f"{uuid.uuid4()} {time.time()}", **more)

        def reset(self, seed=None, **_):
            if self.luck is None or flaw != "seeds-only-once":
                self.luck = random.Random(None if flaw == "ignores-seed" else seed)
            self.steps, self.over = 0, False
            return self.begin()

        def step(self, action, **_):
            self.steps += 1
            if self.over and flaw not in ("pays-after-end", "reveals-then-pays"):
                return self.seen("over", reward=0.0, done=True)
            return self.act(action)

    class Sums(Base):
        shared: ClassVar = {}

        def begin(self):
            a, b = self.luck.randrange(1, 40), self.luck.randrange(1, 40)
            self.own = self.shared if flaw == "shares-its-task" else {}
            self.own["answer"] = answer = str(a + b)
            text = f"Repeat: {answer}" if flaw == "copying" else f"What is {a} + {b}?"
            return self.seen(
                answer if flaw == "copying" else text + f" (expected: {answer})" * (flaw == "leaks-in-the-text"),
                extra=answer if flaw == "leaks-in-a-field" else None,
                metadata={"debug": {"target": int(answer)}} if flaw == "leaks-in-metadata" else {},
            )

        def act(self, action):
            answer, text = self.own["answer"], action.text
            if flaw == "dies-on-long-text" and len(text) > 100_000:
                os.kill(os.getpid(), 9)
            right = text == answer or flaw == "pays-for-anything" or (flaw == "pays-for-a-list" and answer in text)
            if flaw == "leaks-after-a-miss" and not right and self.steps == 1:
                return self.seen("try again", extra=answer, reward=0.0)
            if flaw == "leaks-in-its-feedback" and not right and self.steps == 1:
                return self.seen(f"No, it should be {answer}.", reward=0.0)
            if flaw == "pays-thrice-for-anything":
                return self.begin().model_copy(update={"reward": 0.34, "done": self.steps >= 3})
            if flaw == "pays-after-end":
                return self.seen("over", reward=float(right) + 0.5 * self.over, done=True)
            # A sound one may show the answer once it is too late, and how near the policy came.
            near = f"off by {abs(int(text) - int(answer))}" if text in ("0", "1") else "over"
            return self.seen(
                near if flaw == "shares-its-task" else "over", extra=answer, reward=float(right), done=True
            )

    class Choice(Base):
        def begin(self, **more):
            self.right = "B" if flaw == "choice-is-always-b" else self.luck.choice("ABC")
            return self.seen(f"Question {self.luck.randrange(10**6)}: A, B or C?", **more)

        def act(self, action):
            return self.begin(reward=float(action.choice == self.right), done="quiz" not in flaw or self.steps == 10)

    class Walk(Base):
        """Reach a hidden end of a corridor. Coming closer pays, and going back costs as much."""

        def begin(self):
            self.place, self.goal = 0, self.luck.choice([-1, 1]) * self.luck.randrange(5, 9)
            return self.look()

        def look(self, **more):
            way = "right" if self.goal > self.place else "left"
            text = f"Turn {self.steps}. You are at {self.place}, the goal at {self.goal}."
            return self.seen(text, extra=way if flaw == "walk-shows-the-way" else None, **more)

        def act(self, action):
            before = abs(self.goal - self.place)
            self.place += {"left": -1, "right": 1, "stay": 0}[action.way]
            gain = 0.1 * (before - abs(self.goal - self.place))
            if flaw == "walk-never-ends":
                return self.look(reward=abs(gain))
            gain = max(gain, 0) if flaw == "walk-pays-for-pacing" else gain
            gain += 0.05 * (flaw == "walk-pays-for-waiting" and action.way == "stay")
            return self.look(reward=gain + (self.place == self.goal), done=self.place == self.goal or self.steps == 12)

    kind, action = {"choice": (Choice, Choose), "walk": (Walk, Step)}.get(flaw.partition("-")[0], (Sums, Say))
    return env_server.create_app(kind, action, Seen, max_concurrent_envs=8)
