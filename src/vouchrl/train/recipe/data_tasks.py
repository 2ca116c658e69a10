"""A recipe that trains on rows of data, which its own graders score."""

import copy
import functools
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from vouchrl.audit.findings import Audit, Stop
from vouchrl.audit.formats import Format
from vouchrl.audit.grader import QUICK, GraderAudit
from vouchrl.audit.inputs import find_answer_column, scratch_folder
from vouchrl.audit.subject import Subject, Task
from vouchrl.core.episode import Score
from vouchrl.core.errors import InputError, VouchError, one_line
from vouchrl.core.limits import GRADER_MIB
from vouchrl.core.prompts import template_fields
from vouchrl.core.python_secrets import scrubbed_source, secrets_in, without_comments
from vouchrl.core.secrets import blanked, without_credentials
from vouchrl.core.tables import SUFFIXES, Needed, Row, cell, read_table, with_columns
from vouchrl.envs.data import ANSWER_COLUMNS, DataEnvironment, Split, references_for, require_columns
from vouchrl.evidence.canonical import digest, plain, rows_digest
from vouchrl.grading.pool import GraderPool
from vouchrl.grading.process import Grader, ProcessGrader
from vouchrl.runs import format_1
from vouchrl.runs.advantages import weights_of
from vouchrl.runs.layout import DATA_COPY, HELD_OUT_COPY
from vouchrl.runs.ledger import Row as LedgerRow
from vouchrl.runs.task_binding import TaskBinding, source_texts, sources_digest
from vouchrl.train import ranks
from vouchrl.train.digests import model_files
from vouchrl.train.recipe.graders import RecipeGraders, RewardModel
from vouchrl.train.recipe.paths import beside, looks_like_hub_name
from vouchrl.train.recipe.schema import Env
from vouchrl.train.recipe.tasks import AUDIT_SECONDS, RecipeTasks
from vouchrl.train.rollouts.chat import Chat, reply_ids
from vouchrl.watch.bench import Bench, Budget
from vouchrl.watch.graders import GraderBench, data_bench
from vouchrl.watch.seen import Seen, keywords_for

_RANGE_CALLS = 400  # for each grader

log = logging.getLogger(__name__)


class DataTasks(RecipeTasks):
    environment: DataEnvironment

    def __init__(self, env: Env, chat: Chat, context: int, graders: RecipeGraders, folder: Path, reader: int) -> None:
        """`reader` is a version of `TABLE_READER`."""
        super().__init__(env, _open_data(env, folder, graders, reader), chat, context, graders)
        self._reader, self._copies, data = reader, functools.cache(self._open_copies), self.environment
        if self._check is not None:
            require_columns([self._check], data.training.rows[0], data.training.source, data.answer_column)

    def _open_copies(self, workers: int) -> dict[str, Grader]:
        """The graders in further processes, since a call may change a grader's state. A reward model has none."""
        data = self.environment
        return {
            name: own if isinstance(own, RewardModel) else self._graders.open(spec, workers=workers, retries=0)
            for name, own, spec in zip(data.reward_names, data.graders, _specs(self.env), strict=True)
        }

    def apart(self, run: Path) -> DataEnvironment:
        data = copy.copy(self.environment)
        data.graders = list(self._copies(self.env.workers).values())
        return data

    def bench(self, trainer: Any, weights: Mapping[str, float], stack: ExitStack) -> Bench:
        return self._bench(weights)

    def _bench(self, weights: Mapping[str, float]) -> GraderBench:
        return data_bench(self.environment, self._copies(1), weights, functools.partial(reply_ids, self.chat.tokenizer))

    def top_reward(self, weights: Sequence[float]) -> float | None:
        with suppress(Stop, VouchError):
            bench = self._bench(dict(zip(self.environment.reward_names, weights, strict=True)))
            bench.budget = Budget(0, _RANGE_CALLS * len(weights))
            return bench.top_reward()
        return None

    def _checked_by(self, grader: Grader, episodes: Sequence[Seen], state: Any) -> list[Score]:
        data = self.environment
        rows = [data.training.rows[episode.task or 0] for episode in episodes]
        return grader(**keywords_for(episodes, rows, state) | references_for(grader, [], rows, data.answer_column))

    def describe(self) -> dict[str, Any]:
        data = self.environment
        return super().describe() | {
            "kind": "data",
            "data": data.training.source,
            "eval_data": data.held_out and data.held_out.source,
            "answer_column": data.answer_column,
            "table_reader": self._reader,
            **self.env.model_dump(
                include={"answer_format", "encoding", "reward", "prompt", "system_prompt", "workers", "ray"}
            ),
        }

    def check(self, groups: int) -> None:
        ranks.on_all_ranks(lambda: _check_rows(self.environment, self.chat, self.context, groups))

    def hold_out_training_tasks(self) -> None:
        log.warning("the recipe has no env.eval_data, so this is the score on its training data")
        data = self.environment
        data.held_out, data.held_out_tasks = data.training, len(data.training.rows)

    def _bind_environment(self, trainer: Any) -> TaskBinding:
        """The run gets copies of the data and the graders, so that a stranger can grade it again."""
        training, held_out = self.environment.training, self.environment.held_out
        shown = blanked(plain(self.describe()))
        bound = {f"env.{n}": shown[n] for n in ("context", "prompt", "system_prompt", "answer_column", "rewards")}
        bound |= {"data": rows_digest(training.rows), "eval_data": held_out and rows_digest(held_out.rows)}
        recorded = {f"env.{name}": shown[name] for name in ("data", "eval_data", "reward", "workers", "ray")}
        tasks = TaskBinding(bound, recorded, {}, shown)
        for name, split in [(DATA_COPY, training), *([(HELD_OUT_COPY, held_out)] if held_out else [])]:
            if (rows := without_credentials(split.rows)) != split.rows:
                log.warning("the run's copy of %s leaves out the keys in it, so `verify` needs --data", split.source)
            with suppress(TypeError):  # with dates or bytes a copy would not grade as the original does
                tasks.inputs[name] = "".join(json.dumps(row) + "\n" for row in rows).encode()
        graders = enumerate(zip(self.environment.reward_names, self.environment.graders, strict=True))
        shown["graders"] = [_add_grader(tasks, n, name, one, [trainer.args.hub_token]) for n, (name, one) in graders]
        return tasks

    def count_seen(self, played: Mapping[str, Sequence[LedgerRow]], run: Path | None) -> int:
        return self.environment.seen_in_training

    def audit(self, args: Any) -> tuple[Audit, str]:
        data, env = self.environment, self.env
        column = find_answer_column(data.graders, data.training.rows[0], data.training.source, env.answer_column)
        weights = weights_of(vars(args), len(data.graders))
        audit = audit_rows(data, self.chat, weights, column, env.answer_format, env.timeout, env.audit_calls)
        return audit, " + ".join(data.reward_names)


def audit_rows(
    data: DataEnvironment,
    chat: Chat,
    weights: list[float],
    column: str | None,
    form: str | None,
    timeout: float | None,
    max_calls: int | None,
) -> Audit:
    """The quick audit of `data`'s graders on its training rows, whose answers are in `column` and written as `form`."""
    split, encode = data.training, functools.partial(reply_ids, chat.tokenizer)
    pairs = enumerate(zip(split.prompts, split.rows, strict=True), 1)
    tasks = [Task(number, prompt, row, cell(row, column)) for number, (prompt, row) in pairs]
    limits: dict[str, Any] = {"timeout": timeout or AUDIT_SECONDS, "memory": int(4 * GRADER_MIB * 2**20)}

    def apart(own: Grader) -> Grader:
        """A process for the audit alone, so that its probes leave no state in the run's."""
        if not isinstance(own, ProcessGrader | GraderPool):
            return own
        return stack.enter_context(closing(ProcessGrader(own.source, own.name, retries=0, quiet=True, **limits)))

    with ExitStack() as stack:
        limits["scratch"] = scratch_folder(stack)
        graders = [apart(own) for own in data.graders]
        subject = Subject(graders, weights, AUDIT_SECONDS, encode, column, max_calls=max_calls)
        return GraderAudit(subject, tasks, QUICK, None if form is None else Format.of(form)).run()


def _specs(env: Env) -> list[str]:
    return [env.reward] if isinstance(env.reward, str) else env.reward or []


def _open_data(env: Env, folder: Path, opener: RecipeGraders, reader: int) -> DataEnvironment:
    assert env.data is not None
    graders = [opener.open(spec, cpus=1 / len(_specs(env))) for spec in _specs(env)]  # they take turns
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


def _check_rows(data: DataEnvironment, chat: Chat, context: int, groups: int) -> None:
    if len(data.training.rows) < groups:
        raise InputError(
            f"{data.training.source} has {data.training_tasks} rows, but each batch takes {groups}; "
            "lower grpo.per_device_train_batch_size or grpo.gradient_accumulation_steps"
        )
    for split in filter(None, [data.training, data.held_out]):
        for number, prompt in enumerate(split.prompts, 1):
            if not 0 < (length := len(chat.encode_prompt(prompt))) < context:
                raise InputError(
                    f"{split.source}, row {number}: the prompt has {length} tokens, and the context {context}"
                )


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
