"""A recipe that trains on an OpenEnv server."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from vouchrl.audit.environment import QUICK, EnvironmentAudit
from vouchrl.audit.findings import Audit
from vouchrl.core.episode import Score
from vouchrl.core.errors import InputError
from vouchrl.core.secrets import blanked
from vouchrl.envs import defaults, shipped
from vouchrl.envs.data import require_columns
from vouchrl.evidence.canonical import plain
from vouchrl.evidence.record import Record
from vouchrl.grading.process import Grader
from vouchrl.gym.client import Endpoint, token_from
from vouchrl.gym.identity import expect_after_restart, identity, require_alike
from vouchrl.gym.remote import RemoteEnvironment, Rules
from vouchrl.runs.checkpoints import seal_of, start_anew
from vouchrl.runs.held_out import seen_by_server, task_key
from vouchrl.runs.ledger import Row, read_steps
from vouchrl.runs.plans import origin, read_plan
from vouchrl.runs.step_checks import checked_steps
from vouchrl.runs.task_binding import TaskBinding
from vouchrl.train import ranks
from vouchrl.train.recipe.graders import RecipeGraders
from vouchrl.train.recipe.paths import beside
from vouchrl.train.recipe.schema import SERVER_OPTIONS, Env, Urls
from vouchrl.train.recipe.tasks import AUDIT_SECONDS, RecipeTasks
from vouchrl.train.rollouts.chat import Chat
from vouchrl.train.rollouts.recorded import mismatches, played_again
from vouchrl.watch.bench import Bench
from vouchrl.watch.seen import Seen, keywords_for
from vouchrl.watch.servers import ServerBench

SERVER_SECONDS = 30.0
"""The default time limit for one answer from a server."""

_FREE_RULES = ("max_connections", "reconnect_timeout", "retries")
_EPISODES_PLAYED_AGAIN = 8


class ServerTasks(RecipeTasks):
    environment: RemoteEnvironment

    def __init__(
        self,
        env: Env,
        chat: Chat,
        context: int,
        graders: RecipeGraders,
        folder: Path,
        stack: ExitStack,
        url: Urls | None,
    ) -> None:
        """A shipped server ends with `stack`. `url` replaces the recipe's own."""
        super().__init__(env, _open_server(env, folder, url, stack), chat, context, graders)
        self.secrets, self._options = [os.environ.get(env.token_env or "")], _server_options(env, folder)
        if self._check is not None:
            require_columns([self._check], dict.fromkeys(("seed", "actions")), "a server's episode")

    def apart(self, run: Path) -> RemoteEnvironment:
        if not read_plan(run)["env"]["identity"]["repeatable"]:
            raise InputError("the server does not follow its seeds, so playing it may change what it poses next")
        return self.environment

    def bench(self, trainer: Any, weights: Mapping[str, float], stack: ExitStack) -> Bench:
        return ServerBench(self.environment, read_plan(trainer.run_session.folder))

    def _checked_by(self, grader: Grader, episodes: Sequence[Seen], state: Any) -> list[Score]:
        return grader(**keywords_for(episodes, [{"seed": one.task, "actions": one.actions} for one in episodes], state))

    def describe(self) -> dict[str, Any]:
        server = self.environment
        return super().describe() | {
            "kind": "server",
            "name": self.env.name,
            "options": self._options,
            "token_env": self.env.token_env,
            "url": str(server.endpoint),
            "replicas": list(map(str, server.replicas.endpoints)),
            "timeout": server.endpoint.timeout,
            **dataclasses.asdict(server.rules),
            "action_form": "tools" if self.env.actions == "auto" and self.chat.can_call_tools else "text",
            "action_schema": server.schema["action"],
        }

    def check(self, groups: int) -> None:
        require_alike(self.environment, ranks.on_main_rank)

    def count_seen(self, played: Mapping[str, Sequence[Row]], run: Path | None) -> int:
        if run is None:  # with no ledger to compare with, only a server that poses one task shows itself
            keys = {task_key(row["prompt"]) for rows in played.values() for row in rows}
            return seen_by_server(played, keys if len(keys) == 1 < self.environment.held_out_tasks else ())
        return seen_by_server(played, {key for step in checked_steps(run, read_plan(run)) for key in step.task_keys})

    def audit(self, args: Any) -> tuple[Audit, str]:
        return EnvironmentAudit(self.environment, QUICK, AUDIT_SECONDS).run(), str(self.environment.endpoint)

    def _bind_environment(self, trainer: Any) -> TaskBinding:
        shown = blanked(plain(self.describe())) | {"identity": identity(self.environment)}
        bound = {"context": self.context, **blanked(dataclasses.asdict(self.environment.rules)), **shown["identity"]}
        free = {name: bound.pop(name) for name in _FREE_RULES} | {n: shown[n] for n in ("url", "replicas", "timeout")}
        return TaskBinding(
            {f"env.{n}": v for n, v in bound.items()}, {f"env.{n}": v for n, v in free.items()}, {}, shown
        )

    def check_resumable(self, trainer: Any, seal: Record) -> None:
        """Play some of the run's own episodes again. The identity's actions are guesses, and may earn nothing."""
        run = seal.path.parent.parent
        plan = read_plan(run)
        if not plan["bound"].get("env.repeatable"):
            return
        rows: list[Row] = []
        for step in read_steps(run, origin(plan), ranks=1):
            scored = [row for row in step.episodes if row["reward"] is not None and None not in row["actions"]]
            rows = list({row["reward"]: row for row in [*rows, *scored]}.values())[-_EPISODES_PLAYED_AGAIN:]
            if step.number == seal_of(seal)["step"]:
                break

        def differences() -> list[str]:
            again = played_again(self.environment, trainer.env_rollouts.chat, rows, self.context)
            is_unscored = any(episode.scores["env"] is None for episode in again)
            return [] if is_unscored else [text for _, text in mismatches(rows, again)]

        if (found := differences()) and found == differences():
            raise InputError(
                f"cannot resume {run}: the environment is different: {found[0]}; undo that, {start_anew(seal)}"
            )

    def start(self, trainer: Any, resumed: bool) -> None:
        expect_after_restart(self.environment, read_plan(trainer.run_session.folder)["env"]["identity"])
        super().start(trainer, resumed)


def _server_options(env: Env, folder: Path) -> dict[str, str]:
    """The options that a shipped server is started with. A pack is a path, and an adversary a path or a Hub name."""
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
        url = url or stack.enter_context(shipped.started(env.name, python, _server_options(env, folder)))
    urls = [url or ""] if isinstance(url, str | None) else url
    endpoints = [Endpoint(one, token=token, timeout=env.timeout or SERVER_SECONDS) for one in dict.fromkeys(urls)]
    return RemoteEnvironment(endpoints, Rules(**rules))
