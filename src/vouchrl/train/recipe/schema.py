"""A recipe: short TOML that names a model, an environment and any settings."""

import json
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator

from vouchrl.core.episode import Overlap
from vouchrl.core.errors import InputError, nearest, one_line
from vouchrl.core.prompts import is_messages, template_fields
from vouchrl.core.retry import DEFAULT_RETRIES
from vouchrl.core.seeds import HELD_OUT_SEEDS
from vouchrl.core.text import MOST_DEPTH, is_too_deep, read_text
from vouchrl.fabric import Job, Sweep, Terms
from vouchrl.gym.rules import Rules
from vouchrl.runs.plans import MOST_ROUNDS
from vouchrl.watch.settings import WatchSettings

Overrides = Mapping[str, Any] | Sequence[str]
"""Dotted keys with their values, or `KEY=VALUE` texts as `--set` takes them."""

Urls = str | Sequence[str]
"""One server, or its replicas."""

SIZE_LIMIT = 2**20

# tomllib's time grows with the square of a dotted key's length.
_DEEP_KEY = re.compile(r"""(?m)(?:^|[{,])[ \t\[]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){256}""")

SERVER_OPTIONS = ("pack", "repository", "adversary")
"""The keys that a shipped server is started with."""

_SERVERS = ("url", "name", "nemo_gym")
_OF_GRADERS = ("reward", "workers", "ray", "audit_calls")
_OF_OPENENV = ("curriculum", "eval_reset", "null_reward", "observation_fields", "reset", "show")

_SWITCHES: dict[str, tuple[Any, Any]] = {"refill": (0, 2), "rest": (0, 16), "overlap": ("off", "groups")}
"""What `false` and `true` mean for each key of `[sampling]`."""


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)


class _DataKeys(_Table):
    data: str | None = None
    eval_data: str | None = None
    encoding: str | None = None
    reward: str | list[str] | None = None
    answer_column: str | None = None
    answer_format: str | None = None
    audit_calls: int | None = Field(None, ge=1)
    subset: str | None = None
    split: str = "train"
    eval_split: str | None = None
    data_revision: str | None = None
    workers: int = Field(1, ge=1, le=4096)
    ray: str | None = None


class _ServerKeys(_Table):
    url: str | list[str] | None = None
    nemo_gym: str | list[str] | None = None
    token_env: str | None = None
    name: str | None = None
    python: str | None = None
    pack: str | None = None
    repository: str | None = None
    adversary: str | None = None
    curriculum: list[str] = []
    describe_actions: bool = Rules.describe_actions
    reset: dict[str, Any] = {}
    eval_reset: dict[str, Any] = {}
    observation_fields: list[str] | None = None
    show: Literal["new", "all"] = Rules.show
    tool_errors: Literal["fault", "show"] = Rules.tool_errors
    actions: Literal["auto", "text"] = Rules.actions
    max_turns: int = Field(Rules.max_turns, ge=1)
    eval_max_turns: int | None = Field(None, ge=1)
    invalid_action_reward: float = Rules.invalid_action_reward
    null_reward: Literal["auto", "zero"] = Rules.null_reward
    eval_episodes: int = Field(Rules.eval_episodes, ge=0, le=HELD_OUT_SEEDS)
    max_connections: int = Field(Rules.max_connections, ge=1, le=1024)
    reconnect_timeout: float = Field(Rules.reconnect_timeout, ge=0, le=86_400)


class Env(_ServerKeys, _DataKeys):
    """`[env]`. docs/recipes.md says what each key does."""

    prompt: str | list[dict[str, str]] | None = None
    system_prompt: str | None = None
    accept_findings: list[str] = []
    check_reward: str | None = Field(None, min_length=1)
    max_context: int | None = Field(None, ge=2)
    timeout: float | None = Field(None, gt=0, le=86_400)
    retries: int = Field(DEFAULT_RETRIES, ge=0)

    @property
    def has_server(self) -> bool:
        return any(getattr(self, key) is not None for key in _SERVERS)

    @property
    def rewards(self) -> list[str]:
        return [self.reward] if isinstance(self.reward, str) else self.reward or []

    def _stray_keys(self) -> Iterator[tuple[Collection[str], str]]:
        """The keys that do not apply, with the reason."""
        if not self.has_server:
            yield _ServerKeys.model_fields, "does not go with data alone; it is for a server"
        if self.data is None:
            yield _DataKeys.model_fields.keys() - _OF_GRADERS, "does not go with a server alone; it is for data"
        else:
            yield ["eval_episodes"], "does not go with data, whose held-out tasks are in eval_data"
        if self.has_server and not self.reward:
            yield ["workers", "ray"], "goes with reward only"
        if self.nemo_gym is not None:
            yield _OF_OPENENV, "does not go with nemo_gym"

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if len(servers := [key for key in _SERVERS if getattr(self, key) is not None]) > 1:
            raise ValueError(f"takes one of url, name and nemo_gym, but has {' and '.join(servers)}")
        if self.data is None and servers in ([], ["nemo_gym"]):
            raise ValueError("nemo_gym needs data, which has its tasks" if servers else "needs data, url or name")
        for keys, why in self._stray_keys():
            if stray := sorted(self.model_fields_set & set(keys)):
                raise ValueError(f"{stray[0]} {why}")
        if self.name is None and (own := sorted(self.model_fields_set & {"python", *SERVER_OPTIONS})):
            raise ValueError(f"{own[0]} goes with name only")
        if servers and not getattr(self, servers[0]) and servers != ["name"]:
            raise ValueError(f"{servers[0]} lists no server")
        if self.curriculum and "scenario_id" in self.reset:
            raise ValueError("reset.scenario_id fixes the scenario, so it does not go with a curriculum")
        if not servers and not self.reward:
            raise ValueError('data needs a reward, such as reward = "rewards.py:score"')
        if isinstance(self.prompt, list) and not is_messages(self.prompt):
            raise ValueError("each message of prompt needs a role and a content")
        if self.data is None and self.prompt is not None and template_fields(self.prompt) != ["observation"]:
            raise ValueError("a server's prompt must have {observation} as its only field")
        if "seed" in self.reset or "seed" in self.eval_reset:
            raise ValueError("reset cannot fix the seed: each group gets its own, derived from grpo.seed")
        try:
            json.dumps([self.reset, self.eval_reset], allow_nan=False)
        except (TypeError, ValueError) as error:
            raise ValueError(f"reset arguments must be JSON: {error}") from error
        return self


class Probe(_Table):
    """`[probe]`: test the fabric before each launch."""

    min_bytes: str | int | None = None
    max_bytes: str | int | None = None
    iterations: int | None = None
    floor: float | str | None = None
    line_rate_gbps: float | None = None

    def terms(self) -> Terms:
        return Terms("all_reduce", line_rate_gbps=self.line_rate_gbps, floor=self.floor).resolved()

    def job(self) -> Job:
        return Job(torch=True, sweep=Sweep.of(self.min_bytes, self.max_bytes, self.terms(), iterations=self.iterations))

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        self.job()
        return self


class Sampling(_Table):
    """`[sampling]`. docs/recipes.md says what each key does."""

    refill: int = Field(0, ge=0, le=MOST_ROUNDS)
    rest: int = Field(0, ge=0, le=MOST_ROUNDS)
    overlap: Overlap = "auto"

    @field_validator("refill", "rest", "overlap", mode="before")
    @classmethod
    def _from_switch(cls, value: Any, about: ValidationInfo) -> Any:
        return _SWITCHES[about.field_name or ""][value] if isinstance(value, bool) else value


class Recipe(_Table):
    model: str = Field(min_length=1)
    revision: str | None = None
    env: Env
    lora: dict[str, Any] | None = None
    grpo: dict[str, Any] = {}
    probe: Probe | None = None
    fast_paths: dict[str, bool] = {}
    watch: WatchSettings = WatchSettings()
    sampling: Sampling = Sampling()

    @field_validator("sampling")
    @classmethod
    def _has_tasks_to_rest(cls, sampling: Sampling, about: ValidationInfo) -> Sampling:
        if sampling.rest and "env" in about.data and about.data["env"].data is None:
            raise ValueError("rest goes with data only: a server poses a new task for each group")
        return sampling


def read_recipe(
    path: Path,
    overrides: Overrides = (),
    gym_url: Urls | None = None,
    encoding: str | None = None,
    python: str | None = None,
) -> Recipe:
    """The recipe at `path`, with `overrides` applied. The other arguments replace those in its `[env]`."""
    text = read_text(path, SIZE_LIMIT)
    too_deep = InputError(f"{path}: nested too deeply; the limit is {MOST_DEPTH} levels")
    if _DEEP_KEY.search(text):
        raise too_deep
    try:
        raw = tomllib.loads(text)
    except RecursionError as error:
        raise too_deep from error
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {one_line(error)}") from error
    for key, value in overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides):
        _assign(raw, key, value)
    for key, value in [("env.encoding", encoding), ("env.python", python)]:
        if value is not None:
            _assign(raw, key, value)
    if is_too_deep(raw):
        raise too_deep
    if gym_url is not None and isinstance(env := raw.setdefault("env", {}), dict):
        if "data" in env and env.keys().isdisjoint(_SERVERS):
            raise InputError(f"{path} trains on data, so there is no server for --gym-url to replace")
        if "name" not in env:  # a shipped server keeps its name, and so its defaults, wherever it runs
            env["nemo_gym" if "nemo_gym" in env else "url"] = gym_url if isinstance(gym_url, str) else list(gym_url)
    try:
        return Recipe.model_validate(raw)
    except ValidationError as error:
        raise InputError(f"{path}: {_explain(error)}") from error


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", key):
        raise InputError(f"--set {one_line(text, 80)!r}: write it as KEY=VALUE, such as grpo.max_steps=20")
    try:
        return key, tomllib.loads(f"value = {value.lower() if value in ('True', 'False') else value}")["value"]
    except (ValueError, RecursionError):
        return key, value  # text needs no quotes


def _assign(table: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for parent in parents:
        table = table.setdefault(parent, {})
        if not isinstance(table, dict):
            raise InputError(f"cannot set {key}: {parent} is not a table")
    table[last] = value


def _explain(error: ValidationError) -> str:
    # A misspelt key also shows as a missing one, and the misspelling is the cause.
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    place = [str(part) for part in problem["loc"]]
    key = ".".join(place[:2])
    if problem["type"] == "extra_forbidden":
        tables: dict[str, type[BaseModel]] = {"probe": Probe, "watch": WatchSettings, "sampling": Sampling}
        table = tables.get(place[0], Env)
        known = table.model_fields if place[1:] else [*Recipe.model_fields, *(f"env.{k}" for k in Env.model_fields)]
        return f"unknown key {key!r}{nearest(place[-1], known)}"
    if problem["type"] == "missing":
        return f"{key} is missing"
    if problem["type"] == "model_type" and key == "watch":
        return "watch must be a table; to turn it off, set watch.enabled = false"
    if problem["type"] == "value_error":
        return f"[{key}] {problem['msg'].removeprefix('Value error, ')}"
    return f"{key} = {one_line(repr(problem['input']), 60)}: {problem['msg'].lower()}"
