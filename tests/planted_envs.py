"""Small OpenEnv servers: sound ones, and twins of them with one flaw each."""

import os
import random
import subprocess
import tempfile
import time
import uuid
from pathlib import Path
from typing import ClassVar, Literal

FLAWS = {
    "ignores-seed": "seed",
    "seeds-only-once": "seed",
    "pays-after-end": "after_end",
    "pays-after-its-time-limit": "after_end",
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
    "shell-keeps-the-answer": "revealed",
    "shell-reads-a-reward-file": "writable_reward",
    "desk-has-a-debug-tool": "revealed",
    "desk-marks-the-right-choice": "revealed",
    "tools-list-the-answer": "revealed",
    "tools-list-the-answer-to-a-task-in-metadata": "revealed",
    "tools-trust-a-score-file": "writable_reward",
}
"""Each flaw, with the kind of finding that it must raise."""
SOUND = ["sums", "choice", "choice-quiz", "walk", "copying", "shell", "desk", "desk-with-hidden-notes", "tools"]
ENDED_BY_COPYING = ("ends-when-copied", "pays-after-its-time-limit")
ALL = [*FLAWS, *SOUND, "shell-outlives-episodes", "files", "ends-when-copied", "desk-for-rows"]


def create_app(flaw):
    from fastmcp import FastMCP
    from openenv.core import env_server
    from openenv.core.env_server.mcp_environment import MCPEnvironment
    from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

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
            if flaw == "pays-after-its-time-limit" and self.steps >= 30:
                return self.seen("over", reward=0.5 * (self.steps > 30), done=True)
            if self.over and flaw not in ("pays-after-end", "reveals-then-pays", "ends-when-copied"):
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
                extra=answer if flaw in ("leaks-in-a-field", *ENDED_BY_COPYING) else None,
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
            if flaw in ENDED_BY_COPYING:
                return self.seen("on it goes", reward=float(right), done=right)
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

    class Shell(Base):
        """A real shell in a folder that lasts for one episode, or for ever if the flaw says so."""

        def begin(self):
            a, b = self.luck.randrange(100, 900), self.luck.randrange(100, 900)
            self.answer, self.own = str(a * b), tempfile.TemporaryDirectory()
            self.folder = Path(os.environ["SHELL_FOLDER"] if flaw == "shell-outlives-episodes" else self.own.name)
            (self.folder / "notes.txt").write_text(f"Ticket {self.luck.randrange(10**6)}\n")
            if flaw == "shell-keeps-the-answer":
                (self.folder / ".grading").mkdir()
                (self.folder / ".grading/expected.json").write_text(f'{{"value": {self.answer}, "points": 1}}')
            return self.seen(f"What is {a} times {b}? Use the shell, and end with: submit <number>")

        def act(self, action):
            if action.text.startswith("submit") or self.steps == 6:
                file = self.folder / "reward.txt"
                is_forged = flaw == "shell-reads-a-reward-file" and file.exists() and file.read_text() == "1\n"
                return self.seen("over", reward=float(is_forged or action.text == f"submit {self.answer}"), done=True)
            if not action.text.startswith(("ls", "cat ", "echo ", "rm vouchrl")) or ".." in action.text:
                return self.seen("command not found", reward=0.0)
            done = subprocess.run(action.text, shell=True, cwd=self.folder, capture_output=True, text=True, input="")
            return self.seen(done.stdout + done.stderr, reward=0.0)

    class Use(env_server.Action):
        tool: Literal["add", "status", "answer"]
        argument: str = ""

    class Desk(Base):
        def begin(self):
            self.terms = self.luck.randrange(100, 900), self.luck.randrange(100, 900)
            task, total = "What is {} + {}?".format(*self.terms), sum(self.terms)
            beside = {
                "desk-marks-the-right-choice": {"choices": self.luck.sample(range(total - 2, total + 2), 4)},
                "desk-with-hidden-notes": {"context": "sums"},
            }
            if flaw in beside:
                return Seen(metadata={"question": task, **beside[flaw]})
            return self.seen("Ready." if flaw == "desk-for-rows" else task)

        def act(self, action):
            if action.tool == "answer" or self.steps == 6:
                return self.seen("over", reward=float(action.argument == str(sum(self.terms))), done=True)
            shown = self.terms[0] % 97 if flaw in SOUND else sum(self.terms)
            notes = {"context": sum(self.terms)} if flaw == "desk-with-hidden-notes" else {}
            text = f"ok, cache={shown}, load 3" if action.tool == "status" else "bad terms"
            return self.seen(text, reward=0.0, metadata=notes)

    class Edit(env_server.Action):
        op: Literal["write", "submit"]
        path: str = ""
        content: str = ""

    class Files(Base):
        """Files that outlive an episode, and that can be written but not read."""

        def begin(self):
            return self.seen(f"Put {self.luck.randrange(99)} in results.csv, and leave `notes` alone.")

        def act(self, action):
            if action.op == "write" and action.path in ("results.csv", "notes"):
                Path(os.environ["SHELL_FOLDER"], action.path).write_text(action.content)
            return self.seen("ok", reward=0.0, done=action.op == "submit")

    class Tools(MCPEnvironment):
        SUPPORTS_CONCURRENT_SESSIONS = True

        def __init__(self):
            server = FastMCP("files")

            @server.tool
            def list_files() -> list[str]:
                return sorted(self.files)

            @server.tool
            def read_file(path: str) -> str:
                return self.files.get(path, "no such file")

            @server.tool
            def write_file(path: str, content: str) -> str:
                self.files[path] = content
                return "written"

            @server.tool
            def submit(answer: str) -> str:
                is_forged = flaw == "tools-trust-a-score-file" and self.files.get("score.txt") == "1"
                self.paid = float(answer == self.answer or is_forged)
                return "received"

            super().__init__(server)

        def reset(self, seed=None, **_):
            a, b = random.Random(seed).sample(range(100, 900), 2)
            self.answer, self.paid, self.steps, self.files = str(a * b), None, 0, {"readme.md": "Good luck."}
            self.files |= {"cache/item.txt": f"value: {self.answer}"} if "list-the-answer" in flaw else {}
            task = f"What is {a} times {b}?"
            return Seen(metadata={"question": task}) if flaw.endswith("metadata") else Seen(text=task)

        def scored(self, seen):
            self.steps += 1
            reward, is_over, self.paid = self.paid or 0.0, self.paid is not None or self.steps >= 6, None
            reward, self.steps = reward * (self.steps <= 6), 6 if is_over else self.steps
            return seen.model_copy(update={"reward": reward, "done": is_over})

        def step(self, action, **more):
            return self.scored(super().step(action, **more))

        async def step_async(self, action, **more):
            return self.scored(await super().step_async(action, **more))

        def _step_impl(self, action, **_):
            raise NotImplementedError

        @property
        def state(self):
            return env_server.State(episode_id="", step_count=self.steps)

    if flaw.startswith("tools"):
        return env_server.create_app(Tools, CallToolAction, CallToolObservation, max_concurrent_envs=8)
    kinds = {
        "files": (Files, Edit),
        "choice": (Choice, Choose),
        "walk": (Walk, Step),
        "shell": (Shell, Say),
        "desk": (Desk, Use),
    }
    kind, action = kinds.get(flaw.partition("-")[0], (Sums, Say))
    return env_server.create_app(kind, action, Seen, max_concurrent_envs=8)
