"""Rewards computed again: a recipe's episodes are played through its environment, and a script's are graded."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from vouchrl.core.episode import Environment, Episode
from vouchrl.core.errors import VouchError, described, one_line
from vouchrl.core.secrets import BLANK
from vouchrl.envs import shipped
from vouchrl.envs.data import DataEnvironment, grade_episodes
from vouchrl.envs.served import ConversationGraders
from vouchrl.evidence.canonical import digest, plain
from vouchrl.evidence.claims import Claim, Claims
from vouchrl.grading.keywords import trainer_state
from vouchrl.grading.opening import GRADER_SECONDS
from vouchrl.grading.process import Grader, ProcessGrader
from vouchrl.gym.client import Endpoint, token_from
from vouchrl.gym.games import ServerEnvironment
from vouchrl.gym.identity import identity
from vouchrl.gym.nemo import NemoEnvironment
from vouchrl.gym.nemo_client import NemoEndpoint
from vouchrl.gym.remote import RemoteEnvironment
from vouchrl.gym.rows import Rows
from vouchrl.gym.rules import Rules
from vouchrl.runs import layout
from vouchrl.runs.events import last_event
from vouchrl.runs.ledger import Row, read_steps, recorded_episode
from vouchrl.runs.plans import Plan, grader_names, has_rows, origin, overridden
from vouchrl.runs.schedule import rounds_of
from vouchrl.train.digests import model_files
from vouchrl.train.recipe.graders import RewardModel, open_grader
from vouchrl.train.rollouts.chat import Chat
from vouchrl.train.rollouts.recorded import mismatches, played_again
from vouchrl.train.task_checks import NO_DATA, RunData

_SAVED = ("num_train_epochs", "train_batch_size", "logging_steps", "eval_steps", "save_steps", "log_history")
_OF_A_SERVER = ("schema", "tools", "components", "behaviour")
_IN_PARTS = "; the run set sampling.overlap, which needs scores that do not depend on the rest of their batch"


class Cannot(VouchError):
    """There is nothing to grade with that is known to be what the run used."""


@contextmanager
def unless_it_cannot(claim: Claim) -> Iterator[None]:
    """Within the block, a model, grader or server that is absent or breaks leaves `claim` undecided."""
    try:
        yield
    except Exception as error:  # a stranger's files show as whatever their loaders raise
        claim.cannot(str(error) if isinstance(error, VouchError) else described(error))


class Grading:
    """The run's graders or its server, opened until `stack` ends. `environment` is None for a script."""

    def __init__(
        self,
        run: Path,
        plan: Plan,
        chat: Chat,
        data: RunData,
        gym_url: str | None,
        given: Sequence[str],
        stack: ExitStack,
        is_quiet: bool = False,
    ) -> None:
        self.run, self.plan, self.chat, env = run, plan, chat, plan["env"]
        self.environment: Environment | None = None
        if has_rows(plan) and data.training is None:
            raise Cannot(NO_DATA)
        graders = _graders(run, plan, given, stack, is_quiet) if grader_names(plan) else []
        self.graders = dict(zip(grader_names(plan), graders, strict=False))
        if env["kind"] == "server":
            server = _server(env, Rows(data.training, data.held_out or ()) if data.training else None, gym_url, stack)
            self.environment = (
                server.graded_by(ConversationGraders(graders, env["answer_column"])) if graders else server
            )
            self.environment.reward_names = env["rewards"]
        elif env["kind"] == "data" and data.training is not None:
            held_out = data.split(data.held_out) if data.held_out else None
            self.environment = DataEnvironment(data.split(data.training), held_out, graders, env.get("answer_column"))
            self.environment.reward_names = env["rewards"]
        self._saved: dict[str, Any] = {}
        for step in layout.checkpoint_steps(run)[-1:]:
            self._saved = json.loads((run / layout.checkpoint_name(step) / layout.TRAINER_STATE).read_bytes())

    def state_after(self, step: int, **known: Any) -> Any:
        """The trainer's state as graders saw it, so far as the newest checkpoint tells."""
        saved = {name: self._saved[name] for name in (*_SAVED, "max_steps") if name in self._saved}
        saved["log_history"] = [entry for entry in saved.get("log_history", []) if entry["step"] <= step]
        saved |= {"epoch": self._saved["epoch"]} if step == self._saved.get("global_step") else {}
        return trainer_state(**saved | known, global_step=step)

    def state_when_scored(self, step: int) -> Any:
        """The state that graders saw with the held-out episodes: before the loop began, or after it had ended."""
        if not step:
            planned = self.plan["grpo"]["max_steps"]
            return trainer_state(**{"max_steps": planned} if planned > 0 else {})
        state = self.state_after(step)
        state.log_history.append({"step": step, "epoch": state.epoch})  # the loop's summary
        return state

    def mismatch(self, rows: list[Row], state: Any, held_out: bool = False) -> dict[str, str]:
        """Play `rows` again. Returns the first difference under each claim, and raises if none would be proof."""

        said: set[str] = set()

        def differences() -> list[tuple[str, str]]:
            if self.environment is None:
                return list(mismatches(rows, _graded(rows, state, self.plan, self.graders, self.chat)))
            self.environment.set_trainer_state(state, {})
            # A server gives equal episodes the same answers, so it plays one of each. A grader may look at its batch.
            is_alike, context = not self.graders, self.plan["env"]["context"]
            keys = [
                digest([row["group"], row["task"], row["reset"], row["completion_ids"], row["mask"]])
                if is_alike
                else row["id"]
                for row in rows
            ]
            distinct = dict(zip(keys, rows, strict=True))
            played = played_again(self.environment, self.chat, list(distinct.values()), context, held_out)
            said.add(digest(plain([[episode.prompt, episode.messages] for episode in played])))
            return list(mismatches(rows, list(map(dict(zip(distinct, played, strict=True)).__getitem__, keys))))

        if (found := differences()) and (found != differences() or len(said) > 1):
            raise Cannot("the grader or server does not give the same answer twice")
        if found and (excuse := _other_cause(self.run, self.plan, rows)):
            raise Cannot(f"at step {rows[0]['step']}, {found[0][1]}; {excuse}")
        return dict(reversed(found))


def regrade_run(grading: Grading, claims: Claims) -> None:
    count, is_in_parts = 0, grading.plan["recorded"].get("sampling.overlap") in ("groups", "replies")
    for step in read_steps(grading.run, origin(grading.plan)):
        state = grading.state_after(step.number - 1, max_steps=step.line["max_steps"], epoch=step.line["epoch"])
        for rows in (rows for batch in step.batches() for rows in rounds_of(batch, grading.plan)):
            for name, fault in (found := grading.mismatch(rows, state)).items():
                claims[name].problem(f"step {step.number}: {fault}{_IN_PARTS * is_in_parts}", step.number)
            if found:
                return
            count += len(rows)
    if not count:
        raise Cannot("the ledger has no episodes")
    claims["rewards"].holds(f"the rewards of {count} episodes, graded again")


def _other_cause(run: Path, plan: Plan, rows: list[Row]) -> str | None:
    """Why an honest run's scores could differ from those that its graders give now."""
    if overridden(plan, "rewards"):
        return "a subclass of the trainer shaped the rewards, and its code is not in the run"
    if plan["env"]["kind"] == "script" and (names := last_event(run, "grader_state").get("names")):
        return f"the graders' state is not in the run ({one_line(', '.join(names), 100)})"
    given = [plan["env"].get("prompt"), plan["env"].get("system_prompt"), [row["columns"] for row in rows]]
    return "a secret that the graders were given is not in the run" if BLANK in str(given) else None


def _server(env: dict[str, Any], rows: Rows | None, gym_url: str | None, stack: ExitStack) -> ServerEnvironment:
    if not env["identity"]["repeatable"]:
        raise Cannot("the server ignores seeds, so its episodes cannot be played again")
    if BLANK in str(env["reset"]):
        raise Cannot("a reset argument was a secret, and is not in the run")
    url = gym_url or (
        stack.enter_context(shipped.started(env["name"], None, env["options"])) if env["name"] else env["url"]
    )
    # The run chooses which variable is read, so a token goes only to an address that the user has given.
    token = token_from(env["token_env"]) if gym_url else None
    is_nemo = env.get("protocol") == "nemo_gym"
    endpoint = (NemoEndpoint if is_nemo else Endpoint)(url, token=token, timeout=env["timeout"])
    environment = (NemoEnvironment if is_nemo else RemoteEnvironment)(endpoint, Rules.of_plan(env), rows)
    now = identity(environment)
    if changed := [name for name in _OF_A_SERVER if now.get(name) != env["identity"].get(name)]:
        raise Cannot(f"{environment.endpoint} is not the run's environment: its {changed[0]} is different")
    if environment.schema.get("action") != env["action_schema"] and BLANK not in str(env["action_schema"]):
        raise Cannot(f"{environment.endpoint} does not take the actions that the plan shows")
    return environment


def _graders(run: Path, plan: Plan, given: Sequence[str], stack: ExitStack, is_quiet: bool) -> list[Grader]:
    names, graders = grader_names(plan), list[Grader]()
    if given:
        if len(given) != len(names):
            raise Cannot(f"give --reward once for each of: {', '.join(names)}")
        return [open_grader(spec, Path.cwd(), stack) for spec in given]
    for name, stored in zip(names, plan["env"]["graders"], strict=True):
        if stored.get("model"):
            graders.append(model := RewardModel(stored["model"], Path.cwd()))
            if digest(model_files(model.source)) != plan["bound"][f"reward.{name}"]:
                raise Cannot(f"{model.source} has other files than the reward model that the run is bound to")
            continue
        file = f"{layout.INPUTS}/{stored.get('file')}"
        if stored.get("scrubbed") or not (stored.get("module") or file in plan["files"]):
            raise Cannot(f"the run holds no whole copy of the grader {name}; give it with --reward FILE.py:NAME")
        source = stored.get("module")
        if not source:  # it runs from a copy, since whatever it or Python wrote beside it would spoil the run
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "grader"
            source = str(shutil.copytree((run / file).parent, scratch) / Path(file).name)
        grader = ProcessGrader(source, stored["name"], timeout=GRADER_SECONDS, retries=0, quiet=is_quiet)
        graders.append(stack.enter_context(closing(grader)))
    return graders


def _graded(rows: list[Row], state: Any, plan: Plan, graders: dict[str, Grader], chat: Chat) -> list[Episode]:
    """A script's episodes, graded as TRL would. A single reply is decoded again from its tokens."""
    episodes, columns = [], list[dict[str, Any]]()
    for row in rows:
        episodes.append(episode := recorded_episode(row))
        episode.end = row["end"]
        if plan["env"]["single_turn"] and not overridden(plan, "text"):
            as_message = not isinstance(episode.prompt, str)
            episode.messages = [chat.decode_reply(episode.completion_ids, episode.prompt_ids, as_message, None)]
        columns.append(columns[-1] if row["columns"] is None else row["columns"])
    grade_episodes(episodes, columns, graders, state)
    return episodes
