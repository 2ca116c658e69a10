"""The watch's settings: a recipe's `[watch]`, or a script's `train(watch=...)`."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from vouchrl.core.errors import InputError

DEFAULT_CALLS, FEWEST_CALLS = 64, 16


class WatchSettings(BaseModel):
    """docs/watch.md says what each key does."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    enabled: bool = True
    on_alarm: Literal["warn", "stop"] = "warn"
    calls: int = Field(DEFAULT_CALLS, ge=0, le=1_000_000)

    @classmethod
    def of(cls, given: bool | Mapping[str, Any]) -> "WatchSettings":
        try:
            return cls.model_validate(dict(given) if isinstance(given, Mapping) else {"enabled": given})
        except ValidationError as error:
            name, cause = error.errors()[0]["loc"][0], error.errors()[0]["msg"].lower()
            raise InputError(f"watch takes True, or a dictionary with on_alarm and calls; {name}: {cause}") from error
