"""An episode's return from the rewards that a server sent.

The SDK writes NaN and infinity as `null`, which is also how it writes "no reward". So a missing reward counts as 0
only in the pattern of an environment that pays at the end alone, or where the recipe says that it may.
"""

from collections.abc import Sequence
from typing import Any

from vouchrl.core.episode import Score
from vouchrl.core.errors import Fault, one_line
from vouchrl.grading.scores import as_number


def allows_null(observation_schema: Any) -> bool:
    """Whether the server's schema admits a step without a reward."""
    field = (observation_schema or {}).get("properties", {}).get("reward", {})
    return field.get("type") not in ("number", "integer")


def episode_return(rewards: Sequence[Any], *, done: bool, nullable: bool, null_is_zero: bool) -> Score:
    """The sum of `rewards`, one for each step. None means that the episode was cut short before anything was paid."""
    numbers = [as_number(reward) for reward in rewards if reward is not None]
    if None in numbers:
        bad = next(reward for reward in rewards if reward is not None and as_number(reward) is None)
        raise Fault(f"the server paid {one_line(repr(bad), 60)}, which is not a finite number")
    total = sum(number or 0.0 for number in numbers)
    if null_is_zero or len(numbers) == len(rewards):
        return float(total)
    if nullable and done and len(numbers) == 1 and rewards[-1] is not None:
        return total
    if nullable and not done and not numbers:
        return None
    raise Fault(
        "the server sent a null reward, which is how it also writes NaN; "
        'if this environment means 0 by it, set env.null_reward = "zero"'
    )
