"""A recipe's environment as a run is bound to it, with the copies that let a stranger grade it again."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from vouchrl.core.episode import Environment
from vouchrl.core.python_secrets import scrubbed_source, secrets_in, without_comments
from vouchrl.core.secrets import blanked, without_credentials
from vouchrl.envs.data import DataEnvironment
from vouchrl.evidence.canonical import digest, rows_digest
from vouchrl.grading.pool import GraderPool
from vouchrl.grading.process import ProcessGrader
from vouchrl.gym.identity import identity
from vouchrl.gym.remote import RemoteEnvironment
from vouchrl.train import first_release
from vouchrl.train.provenance import Tasks, model_files

DATA_COPY = "train.jsonl"

_FREE_RULES = ("max_connections", "reconnect_timeout", "retries")

log = logging.getLogger(__name__)


def recipe_tasks(environment: Environment, shown: dict[str, Any], secrets: list[str | None]) -> Tasks:
    """`shown` is the plan's `env` as a dry run prints it."""
    tasks = Tasks({"env.context": shown["context"]}, {}, {}, dict(shown))
    if isinstance(environment, RemoteEnvironment):
        rules = blanked(dataclasses.asdict(environment.rules))
        tasks.env["identity"] = identity(environment)
        free = {
            **{name: rules.pop(name) for name in _FREE_RULES},
            **{name: shown[name] for name in ("url", "replicas", "timeout")},
        }
        tasks.bound |= {f"env.{name}": value for name, value in {**rules, **tasks.env["identity"]}.items()}
        tasks.recorded |= {f"env.{name}": value for name, value in free.items()}
    elif isinstance(environment, DataEnvironment):
        _add_data(tasks, environment)
        tasks.env["graders"] = [
            _add_grader(tasks, number, name, grader, secrets)
            for number, (name, grader) in enumerate(zip(environment.reward_names, environment.graders, strict=True))
        ]
    return tasks


def _add_data(tasks: Tasks, environment: DataEnvironment) -> None:
    training, held_out, shown = environment.training, environment.held_out, tasks.env
    tasks.bound |= {"data": rows_digest(training.rows), "eval_data": held_out and rows_digest(held_out.rows)}
    tasks.bound |= {f"env.{name}": shown[name] for name in ("prompt", "system_prompt", "answer_column", "rewards")}
    tasks.recorded |= {f"env.{name}": shown[name] for name in ("data", "eval_data", "reward", "workers", "ray")}
    if (rows := without_credentials(training.rows)) != training.rows:
        log.warning("the run's copy of %s leaves out the keys in it, so it cannot be graded again", training.source)
    try:
        tasks.inputs[DATA_COPY] = "".join(json.dumps(row) + "\n" for row in rows).encode()
    except TypeError:  # with dates or bytes a copy would not grade as the original does
        tasks.inputs.pop(DATA_COPY, None)


def _add_grader(tasks: Tasks, number: int, name: str, grader: Any, secrets: list[str | None]) -> dict[str, Any]:
    if not isinstance(grader, ProcessGrader | GraderPool):
        tasks.bound[f"reward.{name}"] = digest(model_files(grader.source))
        return {"model": grader.source}
    texts = source_texts(grader)
    tasks.bound[f"reward.{name}"] = sources_digest(texts, secrets)
    tasks.format_1[f"reward.{name}"] = digest(sorted(first_release.source_as_bound(t, secrets) for t in texts.values()))
    if not grader.source.endswith(".py"):
        return {"module": grader.source, "name": grader.name}
    known = [*secrets, *(secret for text in texts.values() for secret in secrets_in(text))]
    public = {relative: scrubbed_source(text, known, suspects=True) for relative, text in texts.items()}
    changed = [file for file in texts if without_comments(public[file]) != without_comments(texts[file])]
    if changed:
        log.warning("the run's copy of %s leaves out what looks like a key, so --regrade needs --reward", changed[0])
    tasks.inputs |= {f"reward-{number}/{relative}": text.encode() for relative, text in public.items()}
    return {"file": f"reward-{number}/{Path(grader.source).name}", "name": grader.name, "scrubbed": bool(changed)}


def source_texts(grader: ProcessGrader | GraderPool) -> dict[str, str]:
    return {relative: _text(Path(path)) for relative, path in grader.files.items()}


def sources_digest(texts: dict[str, str], secrets: list[str | None]) -> str:
    """Of a grader's files without their secrets, so that a run can go on with a new key."""
    return digest(sorted(scrubbed_source(text, secrets) for text in texts.values()))


def _text(path: Path) -> str:
    return path.read_bytes().decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
