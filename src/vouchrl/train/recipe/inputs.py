"""A recipe's rows and graders: reading them, and binding a run to copies of them."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from vouchrl.core.errors import InputError, one_line
from vouchrl.core.prompts import template_fields
from vouchrl.core.python_secrets import scrubbed_source, secrets_in, without_comments
from vouchrl.core.secrets import without_credentials
from vouchrl.core.tables import SUFFIXES, Needed, Row, read_table, with_columns
from vouchrl.envs.data import ANSWER_COLUMNS, TABLE_READER
from vouchrl.evidence.canonical import digest, rows_digest
from vouchrl.grading.pool import GraderPool
from vouchrl.grading.process import Grader, ProcessGrader
from vouchrl.gym.rows import COLUMNS
from vouchrl.runs import format_1
from vouchrl.runs.layout import DATA_COPY, HELD_OUT_COPY
from vouchrl.runs.task_binding import TaskBinding, source_texts, sources_digest
from vouchrl.train.digests import model_files
from vouchrl.train.recipe.paths import beside, looks_like_hub_name
from vouchrl.train.recipe.schema import Env

log = logging.getLogger(__name__)


class Table(NamedTuple):
    source: str
    rows: list[Row]


def read_rows(env: Env, folder: Path, graders: Sequence[Grader], reader: int = TABLE_READER) -> list[Table]:
    """The training rows, followed by the held-out ones if there are any."""
    assert env.data is not None
    named = [
        *(keyword for grader in graders for keyword in grader.keywords),
        *(template_fields(env.prompt) if env.prompt else ["prompt"]),
        *([env.answer_column] if env.answer_column else []),
    ]
    expected = [*(COLUMNS if env.has_server else ANSWER_COLUMNS), *named]
    needed: list[Needed] = [*named, env.answer_column or ANSWER_COLUMNS]

    def table(name: str, part: str) -> Table:
        path = beside(folder, name)
        is_file = path.is_file() or path.suffix.lower() in SUFFIXES or not (path.is_dir() or looks_like_hub_name(name))
        if is_file and name == env.data and env.eval_split and not env.eval_data:
            raise InputError("env.eval_split is for Hub data sets; give a file's held-out rows as env.eval_data")
        if is_file:
            own = needed * (reader > 1)
            return Table(
                str(path), read_table(path, expected, encoding=env.encoding, needed=own, may_lack_all=env.has_server)
            )
        rows = _hub_rows(env, str(path) if path.is_dir() else name, part)
        return Table(f"{name} ({part})", with_columns(rows, expected))

    training, has_held_out = table(env.data, env.split), env.eval_data or env.eval_split
    return [training, table(env.eval_data or env.data, env.eval_split or "test")] if has_held_out else [training]


def require_batch(table: Table, groups: int) -> None:
    if len(table.rows) < groups:
        raise InputError(
            f"{table.source} has {len(table.rows)} rows, but each batch takes {groups}; "
            "lower grpo.per_device_train_batch_size or grpo.gradient_accumulation_steps"
        )


def require_room(source: str, number: int, length: int, context: int) -> None:
    if not 0 < length < context:
        raise InputError(f"{source}, row {number}: the prompt has {length} tokens, and the context {context}")


def bind_rows(tasks: TaskBinding, tables: Sequence[Table]) -> None:
    """The run gets copies of the data and the graders, so that a stranger can grade it again."""
    tasks.bound["eval_data"] = None
    for key, name, (source, own) in zip(("data", "eval_data"), (DATA_COPY, HELD_OUT_COPY), tables, strict=False):
        tasks.bound[key] = rows_digest(own)
        if (rows := without_credentials(own)) != own:
            log.warning("the run's copy of %s leaves out the keys in it, so `verify` needs --data", source)
        with suppress(TypeError):  # with dates or bytes a copy would not grade as the original does
            tasks.inputs[name] = "".join(json.dumps(row) + "\n" for row in rows).encode()
    tasks.recorded |= {f"env.{name}": tasks.env[name] for name in ("data", "eval_data")}


def bind_graders(
    tasks: TaskBinding, names: Sequence[str], graders: Sequence[Grader], secrets: list[str | None]
) -> None:
    pairs = enumerate(zip(names, graders, strict=True))
    tasks.env["graders"] = [_add_grader(tasks, number, name, grader, secrets) for number, (name, grader) in pairs]
    tasks.bound |= {f"env.{name}": tasks.env[name] for name in ("answer_column", "rewards")}
    tasks.recorded |= {f"env.{name}": tasks.env[name] for name in ("reward", "workers", "ray")}


def _hub_rows(env: Env, name: str, split: str) -> list[Row]:
    import datasets

    try:
        rows = datasets.load_dataset(name, env.subset, split=split, revision=env.data_revision).to_list()
    except Exception as error:  # the library raises many kinds, its own and its HTTP client's
        raise InputError(f"{name} is not a file, and does not load as a data set: {one_line(error, 240)}") from error
    if not rows:
        raise InputError(f"{name} ({split}): has no rows")
    return list(rows)


def _add_grader(tasks: TaskBinding, number: int, name: str, grader: Any, secrets: list[str | None]) -> dict[str, Any]:
    if not isinstance(grader, ProcessGrader | GraderPool):
        tasks.bound[f"reward.{name}"] = digest(model_files(grader.source))
        return {"model": grader.source}
    texts = source_texts(grader.files)
    tasks.bound[f"reward.{name}"] = sources_digest(texts, secrets)
    tasks.format_1[f"reward.{name}"] = digest(sorted(format_1.source_as_bound(t, secrets) for t in texts.values()))
    if not grader.source.endswith(".py"):
        return {"module": grader.source, "name": grader.name}
    known = [*secrets, *(secret for text in texts.values() for secret in secrets_in(text))]
    public = {relative: scrubbed_source(text, known, suspects=True) for relative, text in texts.items()}
    changed = [file for file in texts if without_comments(public[file]) != without_comments(texts[file])]
    if changed:
        log.warning("the run's copy of %s leaves out what looks like a key, so --regrade needs --reward", changed[0])
    tasks.inputs |= {f"reward-{number}/{relative}": text.encode() for relative, text in public.items()}
    return {"file": f"reward-{number}/{Path(grader.source).name}", "name": grader.name, "scrubbed": bool(changed)}
