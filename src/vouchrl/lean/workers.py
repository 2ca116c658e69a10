"""A worker answers one request at a time, for one set of imports. There is one kind for each path."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

import psutil

from vouchrl.lean.process import LeanProcess, Message, WorkerLost
from vouchrl.lean.sandbox import Launcher

_REMEMBERED = 1024
_BY_CHANCE = ("time_limit", "memory_limit", "crashed", "worker_died")  # another try might end otherwise
_STACK_KIB = 2**18


class Worker:
    """The fast worker, which forks, limits and ends its own processes. It exits when this process does."""

    def __init__(self, launcher: Launcher, programs: Path, imports: tuple[str, ...]) -> None:
        self.imports, self.last_statement = imports, ""
        self._launcher, self._programs, self._requests = launcher, programs, 0
        self._answers: dict[bytes, Message] = {}
        self._lean = self._start()

    def _start(self) -> LeanProcess:
        return LeanProcess(self._launcher, [self._programs / "worker", *self.imports])

    def _answer(self, seconds: float) -> Message:
        return self._lean.receive(seconds)[0]

    @property
    def is_alive(self) -> bool:
        return self._lean.is_alive

    @property
    def process(self) -> psutil.Process:
        return self._lean.process

    def ask(self, request: Message, seconds: float) -> Message:
        """The answer to `request`, from memory if it has been asked lately. `seconds` is only a watchdog."""
        self.last_statement = request["statement"]
        whole, alone = _key(request), _key(request | {"code": None, "asksKernel": False})
        if known := self._answers.get(whole):
            return known
        if (known := self._answers.get(alone)) and known["report"]["refusal"] and request["audit"]:
            return known
        self._lean.wait_until_ready()
        self._requests += 1
        self._lean.send({**request, "id": self._requests})
        try:
            answer = self._answer(seconds)
        except WorkerLost as lost:
            if request["code"] is not None and lost.status is not None and not lost.was_killed:
                raise WorkerLost("crashed", "Lean ended while auditing it") from lost
            raise
        if answer.get("id") != self._requests:
            self.close()
            raise WorkerLost("worker_died", "the worker's answer is not to this proof")
        if (reason := (answer["report"]["refusal"] or {}).get("code")) not in _BY_CHANCE:
            self._answers[alone if reason == "bad_statement" else whole] = answer
            if len(self._answers) > _REMEMBERED:
                del self._answers[next(iter(self._answers))]
        return answer

    def kill(self) -> None:
        """Kill the worker, from any thread. The thread that is waiting for its answer then closes it."""
        self._lean.kill()

    def close(self) -> None:
        self._lean.close()


def _key(request: Message) -> bytes:
    return hashlib.sha256(json.dumps(request).encode()).digest()


class PortableWorker(Worker):
    """The toolchain's own `lean`, as one process that audits, one for statements, and a new one for each candidate."""

    def _start(self) -> LeanProcess:
        self._lifeline = [os.fdopen(end, mode) for end, mode in zip(os.pipe(), ("rb", "wb"), strict=True)]
        self._elaborating: dict[bool, LeanProcess] = {}
        """By whether it is the one for statements."""
        return self._run("audit")

    def _run(self, role: str) -> LeanProcess:
        lean, lifeline = self._launcher.toolchain.root / "bin" / "lean", self._lifeline[0].fileno()
        flags = ["--memory=0", f"--tstack={_STACK_KIB}", "--threads=1", "--run"]
        command: Sequence[str | Path] = [lean, *flags, self._programs / "Run.lean", role, f"/proc/self/fd/{lifeline}"]
        variables = {"LEAN_PATH": str(self._programs), "VOUCHRL_PATH": self._launcher.environment["LEAN_PATH"]}
        return LeanProcess(self._launcher, [*command, *self.imports], variables, [lifeline])

    def _answer(self, seconds: float) -> Message:
        message, content = self._lean.receive(seconds)
        while "id" not in message:
            if limits := message.get("limits"):
                message, content = self._lean.receive(limits["milliseconds"] / 1000, limits["mebibytes"])
            else:
                report, declarations = self._perform(message, content)
                self._lean.send({"report": report, "size": len(declarations)}, declarations)
                message, content = self._lean.receive(seconds)
        return message

    def _perform(self, message: Message, claims: bytes, is_last_try: bool = False) -> tuple[object, bytes]:
        """A candidate could exit as if it were killed, so it gets one more try and is then taken to have crashed."""
        is_statement, limits = message["job"]["isStatement"], message["job"]["limits"]
        if is_statement not in self._elaborating or not self._elaborating[is_statement].is_alive:
            self._elaborating[is_statement] = self._run("elaborate")
        lean = self._elaborating[is_statement]
        lean.wait_until_ready()
        lean.send(message, claims)
        try:
            reply, declarations = lean.receive(limits["milliseconds"] / 1000, limits["mebibytes"])
        except WorkerLost as lost:
            if lost.was_killed and self.is_alive and not (is_statement or is_last_try):
                return self._perform(message, claims, is_last_try=True)
            is_crash = lost.reason == "worker_died" and not (lost.was_killed and is_statement)
            code, detail = ("crashed", "Lean ended while elaborating it") if is_crash else (lost.reason, str(lost))
            return {"stage": "elaboration", "refusal": {"code": code, "detail": detail}, "messages": []}, b""
        if not is_statement:
            lean.close()
        return reply.get("report"), declarations

    def kill(self) -> None:
        for lean in [self._lean, *self._elaborating.values()]:
            lean.kill()

    def close(self) -> None:
        for lean in [self._lean, *self._elaborating.values()]:
            lean.close()
        for end in self._lifeline:
            end.close()
