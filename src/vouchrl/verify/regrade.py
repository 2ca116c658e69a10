"""Rewards computed again: a recipe's episodes are played through its environment, and a script's are graded."""

import dataclasses
import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from vouchrl.core.episode import Environment, Episode
from vouchrl.core.errors import VouchError, described, one_line
from vouchrl.core.secrets import BLANK
from vouchrl.core.seeds import training_seed
from vouchrl.core.tables import read_table
from vouchrl.envs import shipped
from vouchrl.envs.data import DataEnvironment, Split, grade_episodes
from vouchrl.evidence.canonical import rows_digest
from vouchrl.evidence.findings import Findings
from vouchrl.grading.keywords import trainer_state
from vouchrl.grading.opening import GRADER_SECONDS
from vouchrl.grading.process import Grader, ProcessGrader
from vouchrl.gym.client import Endpoint, token_from
from vouchrl.gym.identity import identity
from vouchrl.gym.remote import RemoteEnvironment, Rules
from vouchrl.runs import layout
from vouchrl.runs.checkpoints import as_sealed
from vouchrl.runs.events import last_event
from vouchrl.runs.ledger import Row, Step, read_steps, recorded_episode
from vouchrl.runs.plans import Plan, origin, read_plan, table_reader
from vouchrl.train.recipe.graders import RewardModel, open_grader
from vouchrl.train.rollouts.chat import Chat
from vouchrl.train.rollouts.recorded import mismatches, played_again

Replay = Callable[[list[Row], Any], list[Episode]]
"""From a batch of the ledger, and the trainer's state when it was sampled, to its episodes as they play out now."""


class _Cannot(VouchError):
    """There is nothing to grade with that is known to be what the run used."""


def regrade_run(run: Path, findings: Findings, gym_url: str | None, rewards: Sequence[str]) -> None:
    plan, count = read_plan(run), 0
    try:
        with ExitStack() as stack:
            replay, saved = _open(run, plan, gym_url, rewards, stack), _saved_state(run)
            for step in read_steps(run, origin(plan)):
                state = _state_before(step, saved)
                for rows in step.batches():
                    if found := list(mismatches(rows, replay(rows, state))):
                        if found != list(mismatches(rows, replay(rows, state))):
                            raise _Cannot("the grader or server does not give the same answer twice")
                        if excuse := _other_cause(run, plan, rows):
                            raise _Cannot(f"at step {step.number}, {found[0]}; {excuse}")
                        findings.problem(f"step {step.number}: {found[0]}", step.number)
                        return
                    if plan["env"]["kind"] == "server" and not _has_own_seeds(rows, plan):
                        findings.problem(f"step {step.number} was played with seeds that are not its own", step.number)
                        return
                    count += len(rows)
    except (VouchError, OSError, ValueError, LookupError, TypeError, OverflowError) as error:
        findings.undecided.append(f"rewards: {error if isinstance(error, VouchError) else described(error)}")
        return
    if count:
        findings.checked.append(f"the rewards of {count} episodes, graded again")
    else:
        findings.undecided.append("rewards: the ledger has no episodes")


def _other_cause(run: Path, plan: Plan, rows: list[Row]) -> str | None:
    """Why an honest run's scores could differ from those that its graders give now."""
    if plan.get("own_rewards"):
        return "a subclass of the trainer shaped the rewards, and its code is not in the run"
    if names := last_event(run, "grader_state").get("names"):
        return f"the graders' state is not in the run ({one_line(', '.join(names), 100)})"
    given = [plan["env"].get("prompt"), plan["env"].get("system_prompt"), [row["columns"] for row in rows]]
    return "a secret that the graders were given is not in the run" if BLANK in str(given) else None


def _saved_state(run: Path) -> dict[str, Any]:
    """What the newest checkpoint tells of the trainer's state at earlier steps."""
    kept = ("num_train_epochs", "train_batch_size", "logging_steps", "eval_steps", "save_steps", "log_history")
    for step in layout.checkpoint_steps(run)[-1:]:
        state = json.loads((run / layout.checkpoint_name(step) / layout.TRAINER_STATE).read_bytes())
        return {name: state[name] for name in kept}
    return {}


def _state_before(step: Step, saved: dict[str, Any]) -> Any:
    history = [entry for entry in saved.get("log_history", []) if entry["step"] < step.number]
    known = {"global_step": step.number - 1, "max_steps": step.line["max_steps"], "epoch": step.line["epoch"]}
    return trainer_state(**saved | known | {"log_history": history})


def _has_own_seeds(rows: list[Row], plan: Plan) -> bool:
    return all(row["task"] == training_seed(plan["grpo"]["seed"], row["batch"], row["group"]) for row in rows)


def _open(run: Path, plan: Plan, gym_url: str | None, rewards: Sequence[str], stack: ExitStack) -> Replay:
    env = plan["env"]
    folders = [run / layout.START, *(run / layout.checkpoint_name(step) for step in layout.checkpoint_steps(run))]
    source = next((str(stack.enter_context(as_sealed(f))) for f in folders if f.is_dir()), plan["model"]["source"])
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    chat = Chat(tokenizer, plan["bound"]["model.stop_tokens"], plan["grpo"]["chat_template_kwargs"] or {})
    if env["kind"] == "script":
        graders = _graders(run, plan, rewards, stack)
        return lambda rows, state: _graded(rows, state, plan, graders, chat)
    environment = _server(env, gym_url, stack) if env["kind"] == "server" else _data(run, plan, rewards, stack)

    def replay(rows: list[Row], state: Any) -> list[Episode]:
        environment.set_trainer_state(state, {})
        return played_again(environment, chat, rows, env["context"])

    return replay


def _server(env: dict[str, Any], gym_url: str | None, stack: ExitStack) -> Environment:
    if not env["identity"]["repeatable"]:
        raise _Cannot("the server ignores seeds, so its episodes cannot be played again")
    if BLANK in str(env["reset"]):
        raise _Cannot("a reset argument was a secret, and is not in the run")
    url = gym_url or (
        stack.enter_context(shipped.started(env["name"], None, env["options"])) if env["name"] else env["url"]
    )
    # The run chooses which variable is read, so a token goes only to an address that the user has given.
    token = token_from(env["token_env"]) if gym_url else None
    rules = Rules(**{field.name: env[field.name] for field in dataclasses.fields(Rules) if field.name in env})
    environment = RemoteEnvironment(Endpoint(url, token=token, timeout=env["timeout"]), rules)
    now = identity(environment)
    if changed := [name for name in ("schema", "behaviour") if now[name] != env["identity"][name]]:
        raise _Cannot(f"{environment.endpoint} is not the run's environment: its {changed[0]} is different")
    return environment


def _data(run: Path, plan: Plan, rewards: Sequence[str], stack: ExitStack) -> Environment:
    env, copy = plan["env"], run / layout.INPUTS / layout.DATA_COPY
    if not copy.is_file() or rows_digest(rows := read_table(copy)) != plan["bound"]["data"]:
        raise _Cannot("the run holds no copy of the data that it is bound to")
    split = Split.of(str(copy), rows, env["prompt"], env["system_prompt"], table_reader(plan))
    environment = DataEnvironment(split, None, _graders(run, plan, rewards, stack))
    environment.reward_names = env["rewards"]
    return environment


def _graders(run: Path, plan: Plan, given: Sequence[str], stack: ExitStack) -> list[Grader]:
    names, graders = plan["env"]["rewards"], list[Grader]()
    if given:
        if len(given) != len(names):
            raise _Cannot(f"give --reward once for each of: {', '.join(names)}")
        return [open_grader(spec, Path.cwd(), stack) for spec in given]
    for name, stored in zip(names, plan["env"]["graders"], strict=True):
        if stored.get("model"):
            graders.append(RewardModel(stored["model"], Path.cwd()))
            continue
        file = f"{layout.INPUTS}/{stored.get('file')}"
        if stored.get("scrubbed") or not (stored.get("module") or file in plan["files"]):
            raise _Cannot(f"the run holds no whole copy of the grader {name}; give it with --reward FILE.py:NAME")
        source = stored.get("module")
        if not source:  # it runs from a copy, since whatever it or Python wrote beside it would spoil the run
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "grader"
            source = str(shutil.copytree((run / file).parent, scratch) / Path(file).name)
        grader = ProcessGrader(source, stored["name"], timeout=GRADER_SECONDS, retries=0)
        graders.append(stack.enter_context(closing(grader)))
    return graders


def _graded(rows: list[Row], state: Any, plan: Plan, graders: list[Grader], chat: Chat) -> list[Episode]:
    """A script's episodes, graded as TRL would. A single reply is decoded again from its tokens."""
    episodes, columns = [], list[dict[str, Any]]()
    for row in rows:
        episodes.append(episode := recorded_episode(row))
        if plan["env"]["single_turn"]:
            as_message = not isinstance(episode.prompt, str)
            episode.messages = [chat.decode_reply(episode.completion_ids, episode.prompt_ids, as_message, None)]
        columns.append(columns[-1] if row["columns"] is None else row["columns"])
    grade_episodes(episodes, columns, dict(zip(plan["env"]["rewards"], graders, strict=True)), state)
    return episodes
