"""Real OpenEnv SDK servers with chosen behaviour. As a script, it serves each on loopback under a prefix."""

import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from typing import Literal

TOKEN = "open-sesame"


def create_app():
    import planted_envs
    import tool_servers
    from fastapi import FastAPI
    from fastmcp import FastMCP
    from openenv.core import env_server
    from openenv.core.env_server.mcp_environment import MCPEnvironment
    from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
    from pydantic import field_validator
    from pydantic_core import PydanticCustomError

    class Say(env_server.Action):
        text: str

        @field_validator("text")
        @classmethod
        def _polite(cls, text):
            if text == "rude":
                raise PydanticCustomError("rude", "be polite")
            if text == "vile":
                raise ValueError("be very polite")
            return text

    class Move(env_server.Action):
        way: Literal["left", "right"]

    class Seen(env_server.Observation):
        text: str = ""

        @field_validator("text")
        @classmethod
        def _sane(cls, text):
            if text == "insane":
                raise ValueError("the environment's own bug")
            return text

    once, meetings = set(), {}

    class Scripted(env_server.Environment):
        """Obeys its reset arguments. `trouble` strikes at the second step; with `once_as`, only the first time."""

        SUPPORTS_CONCURRENT_SESSIONS = True

        def reset(
            self, seed=None, turns=3, trouble=None, rewards=None, once_as=None, meet=0, text=None, pause=0, **more
        ):
            self.seed, self.turns, self.trouble, self.rewards, self.steps = seed, turns, trouble, rewards, 0
            self.once_as, self.text = once_as, text
            self.rewards = [None] * turns if more.get("silent") else rewards
            self.meeting = meetings.setdefault((seed, meet), threading.Barrier(meet)) if meet else None
            time.sleep(pause)
            return Seen(text=f"seed {seed}", metadata={"secret": "hidden"})

        def step(self, action, **_):
            self.steps += 1
            said = action.text if isinstance(action, Say) else action.way
            reward = self.rewards[self.steps - 1] if self.rewards else sum(said.encode()) % 7 / 4
            if self.meeting:
                self.meeting.wait(10)
            if self.trouble and self.steps == min(2, self.turns) and self.once_as not in once:
                once.update({self.once_as} - {None})
                if self.trouble == "die":
                    os.kill(os.getpid(), 9)
                if self.trouble == "hang":
                    time.sleep(20)
                if self.trouble == "crash":
                    raise RuntimeError("grader blew up")
                if self.trouble == "bad-observation":
                    return Seen(text=17)
                reward = float(self.trouble)
            return Seen(text=self.text or f"turn {self.steps}", reward=reward, done=self.steps >= self.turns)

        @property
        def state(self):
            return env_server.State(step_count=self.steps)  # raises before the first reset, as many do

    class Inverted(Scripted):
        def step(self, action, **_):
            seen = super().step(action)
            return seen.model_copy(update={"reward": -seen.reward})

    class Subtle(Scripted):
        """Pays otherwise only for what a probe would not think of saying."""

        def step(self, action, **_):
            seen = super().step(action)
            return seen.model_copy(update={"reward": seen.reward + (action.text not in ("0", "yes", "a"))})

    class Unseeded(Scripted):
        def reset(self, **_):
            return super().reset(seed=os.urandom(4).hex())

    class Constant(Scripted):
        def reset(self, **_):
            return super().reset(seed=0)

    class Tools(MCPEnvironment):
        SUPPORTS_CONCURRENT_SESSIONS = True

        def __init__(self):
            server = FastMCP("tools")

            @server.tool
            def add(a: int, b: int) -> int:
                """Add two numbers."""
                return a + b

            super().__init__(server)

        def reset(self, **_):
            return Seen(text="use a tool")

        def _step_impl(self, action, **_):
            raise NotImplementedError

        @property
        def state(self):
            return env_server.State()

    def guarded(inner):
        async def app(scope, receive, send):
            if dict(scope["headers"]).get(b"authorization") == f"Bearer {TOKEN}".encode():
                await inner(scope, receive, send)
            elif scope["type"] == "websocket":
                await send({"type": "websocket.close"})
            else:
                await send({"type": "http.response.start", "status": 401})
                await send({"type": "http.response.body"})

        return app

    def scripted(capacity, action=Say, kind=Scripted):
        kind = type("Scripted", (kind,), {})  # all describe themselves alike
        return env_server.create_app(kind, action, Seen, max_concurrent_envs=capacity)

    app = FastAPI()
    for prefix, inner in {
        "/say": scripted(64, kind=Inverted if os.environ.get("SERVER_INVERTED") else Scripted),
        "/move": scripted(64, Move),
        "/inverted": scripted(64, kind=Inverted),
        "/subtle": scripted(64, kind=Subtle),
        "/unseeded": scripted(64, kind=Unseeded),
        "/constant": scripted(64, kind=Constant),
        "/one": scripted(1),
        "/three": scripted(3),
        "/deep/down/guarded": guarded(scripted(64)),
        **{f"/planted/{flaw}": planted_envs.create_app(flaw) for flaw in planted_envs.ALL},
        **{f"/tools/{name}": inner for name, inner in tool_servers.create_apps().items()},
        "/mcp": env_server.create_app(Tools, CallToolAction, CallToolObservation, max_concurrent_envs=8),
    }.items():
        app.mount(prefix, inner)
    return app


@contextmanager
def running(*arguments, **variables):
    """The `host:port` of a new server. `arguments` may be a certificate and its key."""
    command, environment = [sys.executable, __file__, *arguments], os.environ | variables
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


if __name__ == "__main__":
    import socket

    import uvicorn

    from vouchrl.gym.serving import prepare_sdk

    prepare_sdk()
    tls = dict(zip(("ssl_certfile", "ssl_keyfile"), sys.argv[1:], strict=False))
    # Impatient pings, so that a client which fails to answer them is dropped within a test's time.
    config = uvicorn.Config(create_app(), log_level="critical", ws_ping_interval=0.3, ws_ping_timeout=2, **tls)
    listener = socket.create_server((os.environ.get("SERVER_HOST", "127.0.0.1"), int(os.environ.get("SERVER_PORT", 0))))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print("{}:{}".format(*listener.getsockname()), flush=True)
    uvicorn.Server(config).run([listener])
