"""A recipe that trains on rows of data, which its own graders score."""

import copy
import functools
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
from vouchrl.core.errors import VouchError
from vouchrl.core.limits import GRADER_MIB
from vouchrl.core.secrets import blanked
from vouchrl.core.tables import cell
from vouchrl.envs.data import DataEnvironment, Split, references_for, require_columns
from vouchrl.evidence.canonical import plain
from vouchrl.grading.pool import GraderPool
from vouchrl.grading.process import Grader, ProcessGrader
from vouchrl.runs.advantages import weights_of
from vouchrl.runs.ledger import Row as LedgerRow
from vouchrl.runs.task_binding import TaskBinding
from vouchrl.train import ranks
from vouchrl.train.recipe import inputs
from vouchrl.train.recipe.graders import RecipeGraders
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
        data = self.environment
        return dict(zip(data.reward_names, self._graders.copies(data.graders, workers), strict=True))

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
        data, shown = self.environment, blanked(plain(self.describe()))
        tasks = TaskBinding({f"env.{n}": shown[n] for n in ("context", "prompt", "system_prompt")}, {}, {}, shown)
        inputs.bind_rows(tasks, [inputs.Table(one.source, one.rows) for one in (data.training, data.held_out) if one])
        inputs.bind_graders(tasks, data.reward_names, data.graders, [trainer.args.hub_token])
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


def _open_data(env: Env, folder: Path, opener: RecipeGraders, reader: int) -> DataEnvironment:
    graders = opener.open_rewards()
    tables = inputs.read_rows(env, folder, graders, reader)
    training, *held_out = (Split.of(*table, env.prompt, env.system_prompt, reader) for table in tables)
    return DataEnvironment(training, next(iter(held_out), None), graders, env.answer_column)


def _check_rows(data: DataEnvironment, chat: Chat, context: int, groups: int) -> None:
    inputs.require_batch(inputs.Table(data.training.source, data.training.rows), groups)
    for split in filter(None, [data.training, data.held_out]):
        for number, prompt in enumerate(split.prompts, 1):
            inputs.require_room(split.source, number, len(chat.encode_prompt(prompt)), context)
