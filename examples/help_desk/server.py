"""A shop's help desk as an OpenEnv tool server. Run it with `python server.py [PORT]`; it listens on loopback.

A customer writes in. `find` gives the number of their order, `track` gives the carrier's note on it, and `resolve` ends
the episode. The note alone says how to resolve the ticket, and each of the five ways is right equally often.
The reward is 1 for the right way, provided that the order has been tracked.
"""

import random
import sys
from typing import Any, Literal

from vouchrl.gym.serving import prepare_sdk, serve

prepare_sdk()

from fastmcp import FastMCP  # noqa: E402
from openenv.core.env_server import Observation, State, create_app  # noqa: E402
from openenv.core.env_server.mcp_environment import MCPEnvironment  # noqa: E402
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation  # noqa: E402

# The test split shares no name and no note with the training split.
NAMES = {
    "train": ["Alice", "Ben", "Carla", "David", "Emma", "Frank", "Grace", "Henry", "Julia", "Kevin", "Laura", "Martin"],
    "test": ["Nina", "Oscar", "Paula", "Robert", "Sarah", "Victor"],
}
NOTES = {
    "train": {
        "search": ["lost in transit", "missing for a month", "stolen from the van", "lost at the depot", "never found"],
        "repair": ["arrived broken", "damaged by water", "crushed in the van", "cracked in transit", "damaged at sea"],
        "wait": ["on its way", "arriving tomorrow", "in transit, on time", "out for delivery", "arriving in May"],
        "call": ["address unknown", "wrong street name", "no house number", "address incomplete", "wrong postcode"],
        "charge": ["postage unpaid", "customs fee due", "tax not paid", "payment declined", "fee owed at the depot"],
    },
    "test": {
        "search": ["lost at the airport", "missing since May", "stolen at the door"],
        "repair": ["broken at the airport", "damaged by fire", "arrived cracked"],
        "wait": ["arriving on Friday", "on time so far", "on its way by air"],
        "call": ["wrong address given", "street unknown", "no postcode"],
        "charge": ["import tax unpaid", "storage fee owed", "postage not paid"],
    },
}
CITIES = ["Paris", "Rome", "Oslo", "Vienna", "Lisbon", "Dublin", "Prague", "Madrid"]


class HelpDesk(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self) -> None:
        tools = FastMCP("help desk")

        @tools.tool
        def find(customer: str) -> str:
            """The number of a customer's order."""
            return f"order {self.order}" if customer == self.customer else "no such customer"

        @tools.tool
        def track(order: int) -> str:
            """The carrier's note on an order."""
            self.is_tracked |= order == self.order
            return self.note if order == self.order else "no such order"

        @tools.tool
        def resolve(action: Literal["search", "repair", "wait", "call", "charge"]) -> str:
            """Close the ticket."""
            return "closed"

        super().__init__(tools)

    def reset(self, seed: int = 0, split: str = "train", **_: Any) -> Observation:
        luck = random.Random(seed)
        self.action = list(NOTES[split])[seed % 5]
        self.customer, self.order = luck.choice(NAMES[split]), luck.randrange(10, 100)
        self.note, self.is_tracked = luck.choice(NOTES[split][self.action]), False
        return Observation(metadata={"question": f"{self.customer} from {luck.choice(CITIES)} asks about an order."})

    async def step_async(self, action: Any, **_: Any) -> Observation:
        seen = await super().step_async(action)
        if getattr(action, "tool_name", None) == "resolve" and seen.error is None:
            seen.done, seen.reward = True, float(self.is_tracked and action.arguments["action"] == self.action)
            self.action = None  # a ticket is paid once
        return seen

    def _step_impl(self, action: Any, **_: Any) -> Observation:
        raise ValueError("the only action is to call a tool")

    @property
    def state(self) -> State:
        return State()


if __name__ == "__main__":
    app = create_app(HelpDesk, CallToolAction, CallToolObservation, max_concurrent_envs=64)
    serve(app, "127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8000, lambda url: print(url, flush=True))
