"""Opening the environment that a recipe names."""

import dataclasses
import re
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from vouchrl.core.episode import Environment
from vouchrl.core.errors import InputError, one_line
from vouchrl.core.prompts import template_fields
from vouchrl.core.tables import SUFFIXES, Needed, Row, read_table, with_columns
from vouchrl.envs import defaults, shipped
from vouchrl.envs.data import ANSWER_COLUMNS, DataEnvironment, Split
from vouchrl.grading.opening import GRADER_SECONDS, open_function
from vouchrl.grading.process import Grader
from vouchrl.gym.client import Endpoint, token_from
from vouchrl.gym.remote import RemoteEnvironment, Rules
from vouchrl.train.recipe import SERVER_OPTIONS, Env, Urls

SERVER_SECONDS = 30.0
"""The default for one answer from a server."""


def beside(folder: Path, name: str) -> Path:
    """A path as a recipe in `folder` means it. Links are kept, since a virtual environment's python is one."""
    return (folder / Path(name).expanduser()).absolute()


def looks_like_hub_name(name: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) is not None


def open_environment(env: Env, folder: Path, gym_url: Urls | None, stack: ExitStack, reader: int) -> Environment:
    """The environment. The processes that it needs end with `stack`. `reader` is a version of `TABLE_READER`."""
    return _open_data(env, folder, stack, reader) if env.data is not None else _open_server(env, folder, gym_url, stack)


def server_options(env: Env, folder: Path) -> dict[str, str]:
    """A pack is a path, and an adversary a path or a name on the Hub."""
    options = {key: value for key in SERVER_OPTIONS if (value := getattr(env, key)) is not None}
    paths = [key for key in options if key == "pack" or (key == "adversary" and beside(folder, options[key]).exists())]
    return options | {key: str(beside(folder, options[key])) for key in paths}


def _open_server(env: Env, folder: Path, gym_url: Urls | None, stack: ExitStack) -> RemoteEnvironment:
    token = token_from(env.token_env)
    rules = {field.name: getattr(env, field.name) for field in dataclasses.fields(Rules)}
    url = gym_url or env.url
    if env.name is not None:
        shipped.check_name(env.name)
        for key, default in defaults.RULES[env.name].items():
            if key not in env.model_fields_set:
                rules[key] = default
            elif isinstance(default, dict):
                rules[key] = {**default, **rules[key]}
        if "scenario_id" in rules["reset"]:
            rules["curriculum"] = []
        if not url and "reconnect_timeout" not in env.model_fields_set:
            rules["reconnect_timeout"] = 0.0  # nothing would restart a server that the run itself started
        python = str(beside(folder, env.python)) if env.python and "/" in env.python else env.python
        url = url or stack.enter_context(shipped.started(env.name, python, server_options(env, folder)))
    urls = [url or ""] if isinstance(url, str | None) else url
    endpoints = [Endpoint(one, token=token, timeout=env.timeout or SERVER_SECONDS) for one in dict.fromkeys(urls)]
    return RemoteEnvironment(endpoints, Rules(**rules))


def _open_data(env: Env, folder: Path, stack: ExitStack, reader: int) -> DataEnvironment:
    assert env.data is not None and env.reward is not None
    specs = [env.reward] if isinstance(env.reward, str) else env.reward
    options: dict[str, Any] = {
        "timeout": env.timeout or GRADER_SECONDS,
        **env.model_dump(include={"retries", "workers", "ray"}),
    }
    graders = [open_grader(spec, folder, stack, **options, cpus=1 / len(specs)) for spec in specs]  # they take turns
    named = [
        *(keyword for grader in graders for keyword in grader.keywords),
        *(template_fields(env.prompt) if env.prompt else ["prompt"]),
        *([env.answer_column] if env.answer_column else []),
    ]
    expected = [*ANSWER_COLUMNS, *named]
    needed: list[Needed] = [*named, env.answer_column or ANSWER_COLUMNS]

    def split(name: str, part: str) -> Split:
        path = beside(folder, name)
        is_file = path.is_file() or path.suffix.lower() in SUFFIXES or not (path.is_dir() or looks_like_hub_name(name))
        if is_file and name == env.data and env.eval_split and not env.eval_data:
            raise InputError("env.eval_split is for Hub data sets; give a file's held-out rows as env.eval_data")
        if is_file:
            rows = read_table(path, expected, encoding=env.encoding, needed=needed if reader > 1 else ())
            return Split.of(str(path), rows, env.prompt, env.system_prompt, reader)
        rows = _hub_rows(env, str(path) if path.is_dir() else name, part)
        return Split.of(f"{name} ({part})", with_columns(rows, expected), env.prompt, env.system_prompt, reader)

    training = split(env.data, env.split)
    held_out = split(env.eval_data or env.data, env.eval_split or "test") if env.eval_data or env.eval_split else None
    return DataEnvironment(training, held_out, graders, env.answer_column)


def _hub_rows(env: Env, name: str, split: str) -> list[Row]:
    import datasets

    try:
        rows = datasets.load_dataset(name, env.subset, split=split, revision=env.data_revision).to_list()
    except Exception as error:  # the library raises many kinds, its own and its HTTP client's
        raise InputError(f"{name} is not a file, and does not load as a data set: {one_line(error, 240)}") from error
    if not rows:
        raise InputError(f"{name} ({split}): has no rows")
    return list(rows)


def open_grader(spec: str, folder: Path, stack: ExitStack, retries: int = 0, **options: Any) -> Grader:
    """`options` are those of `open_function`."""
    if ":" not in spec and not spec.endswith(".py"):
        from vouchrl.train.reward_model import RewardModel

        return RewardModel(spec, folder)
    return stack.enter_context(closing(open_function(spec, folder, retries=retries, **options)))
