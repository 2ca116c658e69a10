"""Real SDK servers in the shapes of OpenEnv's own: `echo_env`, `finqa_env`, `agent_world_model_env` and TextArena."""

import asyncio
import os
import random
from typing import Annotated, Any

RULES = "[GAME] You are Player 0. Guess the hidden number, and write it like [5].\nYou have three guesses."


def create_apps():
    from fastmcp import FastMCP
    from openenv.core import env_server
    from openenv.core.env_server import Observation
    from openenv.core.env_server.mcp_environment import MCPEnvironment
    from openenv.core.env_server.mcp_types import (
        CallToolAction,
        CallToolObservation,
        ListToolsAction,
        ListToolsObservation,
    )
    from pydantic import Field, TypeAdapter

    class Echo(MCPEnvironment):
        """It has no task and pays nothing. `trouble` strikes at the call of a long message, which no probe makes."""

        SUPPORTS_CONCURRENT_SESSIONS = True
        state = env_server.State()

        def __init__(self):
            super().__init__(server := FastMCP("tools"))
            self.add_tools(server.tool)

        def add_tools(self, tool):
            @tool
            async def echo(message: str) -> str:
                """Say a message back."""
                if len(message) > 3 and self.trouble == "die":
                    os.kill(os.getpid(), 9)
                if len(message) > 3 and self.trouble == "hang":
                    await asyncio.sleep(20)
                if len(message) > 3 and self.trouble:
                    raise RuntimeError(self.trouble)
                return message.upper() if self.shouts else message

        def reset(self, trouble=None, shouts=False, **_):
            self.trouble, self.shouts = trouble, shouts
            return Observation(reward=0.0, metadata={"status": "ready", "message": "Echo is ready!"})

        def _step_impl(self, action, **_):
            raise NotImplementedError

    class Described(Echo):
        def add_tools(self, tool):
            @tool
            def echo(message: str) -> str:
                """Repeat a message."""
                return message

    class Questions(Echo):
        """Its task is in the metadata, beside the answer."""

        def add_tools(self, tool):
            @tool
            def look_up(year: int) -> dict:
                return {"revenue": year % 97}

            @tool
            def submit(answer: str) -> str:
                return "submitted"

        def reset(self, seed=0, **_):
            self.year = 1000 + seed % 997
            task = {"question": f"What was the revenue in {self.year}?", "query": "select 41", "company": "acme"}
            return Observation(reward=0.0, metadata=task | {"ground_truth": f"truly {self.year % 97}", "history": []})

        async def step_async(self, action, **_):
            seen = await super().step_async(action)
            if getattr(action, "tool_name", None) != "submit":
                return seen
            return Observation(done=True, reward=float(action.arguments["answer"] == str(self.year % 97)))

    class OwnCall(CallToolAction):
        """With this as its action, a server refuses the step that lists its tools."""

    either = TypeAdapter(Annotated[ListToolsAction | CallToolAction, Field(discriminator="type")])

    class Either(env_server.Action):
        model_validate = staticmethod(either.validate_python)
        model_json_schema = staticmethod(either.json_schema)

    class Told(Observation):
        task: str | None = None
        tool_result: Any = None

    class Worlds(env_server.Environment):
        """Each scenario has a tool of its own."""

        SUPPORTS_CONCURRENT_SESSIONS = True
        state = env_server.State()

        def reset(self, scenario="shop", **_):
            self.scenario = scenario
            return Told(task=f"Open the {scenario}.")

        def step(self, action, **_):
            if action.type == "call_tool" and (action.arguments or self.scenario == "ruin"):
                return self.rare(action)
            tool = {"name": f"open_{self.scenario}", "description": "", "input_schema": {"type": "object"}}
            return (
                ListToolsObservation(tools=[tool])
                if action.type == "list_tools"
                else Told(tool_result="open", reward=None if self.scenario == "void" else 1)
            )

        def rare(self, action):
            if not action.arguments:
                raise RuntimeError("guessed calls fail here")
            return Told(done=True, reward=float("nan"))

    class Message(env_server.Action):
        message: str

    class Arena(Observation):
        prompt: str
        messages: list[dict]
        legal_players: list[int]

    class Guessing(env_server.Environment):
        """It repeats its rules and history at every turn, and draws its hidden number without the seed."""

        SUPPORTS_CONCURRENT_SESSIONS = True

        def reset(self, **_):
            self.text, self.hidden = RULES, random.randrange(10**9)
            return self.seen()

        def step(self, action, **_):
            self.text += f"\n[Player] {action.message}\n[GAME] " + (
                str(self.hidden) if action.message == "hint" else "No."
            )
            return self.seen(reward=0.0)

        def seen(self, **more):
            said = {"sender_id": -1, "content": self.text, "category": "MESSAGE"}
            return Arena(prompt=RULES, messages=[said], legal_players=[0], **more)

        @property
        def state(self):
            return env_server.State(hidden=self.hidden)

    kinds = {
        "echo": (Echo, CallToolAction, CallToolObservation),
        "described": (type("Echo", (Described,), {}), CallToolAction, CallToolObservation),
        "questions": (Questions, OwnCall, CallToolObservation),
        "worlds": (Worlds, Either, Told),
        "arena": (Guessing, Message, Arena),
    }
    return {name: env_server.create_app(*kind, max_concurrent_envs=16) for name, kind in kinds.items()}
