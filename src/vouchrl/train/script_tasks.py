"""A script's data and graders as a run is bound to them, with the copies that let a stranger grade it again."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from datasets import Dataset
from torch import nn

from vouchrl.core.python_secrets import scrubbed_source
from vouchrl.core.secrets import without_credentials
from vouchrl.evidence.canonical import canonical, digest, plain, rows_digest
from vouchrl.grading.bindings import bind
from vouchrl.grading.definitions import define
from vouchrl.grading.pool import GraderPool
from vouchrl.grading.process import ProcessGrader
from vouchrl.grading.scores import distinct_names
from vouchrl.runs import format_1
from vouchrl.runs.layout import DATA_COPY
from vouchrl.runs.plans import has_own_rollout, overridden, read_plan, value_name
from vouchrl.runs.task_binding import TaskBinding, source_texts, sources_digest
from vouchrl.train.digests import tensors_digest
from vouchrl.train.grader_copies import copies_of
from vouchrl.train.grader_state import DIGESTS_BEFORE_TRAINING
from vouchrl.train.rollouts.chat import reply_ids
from vouchrl.train.task_source import TaskSource
from vouchrl.train.trl.internals import standalone_tools
from vouchrl.watch.bench import Bench
from vouchrl.watch.graders import script_bench

LARGEST_STORED_DATA = 64 * 2**20

_STREAMED_ROWS = 256


class ScriptTasks(TaskSource):
    """The data set and the reward objects that a script gave the trainer."""

    def bind(self, trainer: Any) -> TaskBinding:
        data, names = trainer.train_dataset, distinct_names(trainer.reward_func_names)
        tasks = TaskBinding({}, {}, {}, {"kind": "script", "rewards": names, "graders": []})
        _add_data(tasks, data, trainer.store_data)
        modules = {name: _add_code(tasks, name, code) for name, code in self.user_code(trainer).items()}
        for number, (name, grader) in enumerate(zip(names, trainer.reward_funcs, strict=True)):
            source = None
            if isinstance(grader, nn.Module):
                tasks.bound[f"reward.{name}"] = tensors_digest(grader.named_parameters())
            elif isinstance(grader, ProcessGrader | GraderPool):
                tasks.bound[f"reward.{name}"] = digest([grader.name, sources_digest(source_texts(grader.files), [])])
                tasks.format_1[f"reward.{name}"] = None
                tasks.unbound_in_format_1.append(f"the source of {grader.source}:{grader.name}")
            elif (module := modules[f"reward.{name}"]) is not None:
                source = f"reward-{number}/grader.py"
                tasks.inputs[source] = module.encode()
            tasks.env["graders"].append({"file": source, "name": "grader"})
        tasks.env["single_turn"] = all(name.startswith("reward.") for name in modules)
        tasks.earlier = {name: set(DIGESTS_BEFORE_TRAINING.get((name, now), ())) for name, now in tasks.bound.items()}
        return tasks

    def bench(self, trainer: Any, weights: Mapping[str, float], stack: ExitStack) -> Bench:
        plan = read_plan(run := trainer.run_session.folder)
        graders = dict(zip(weights, trainer.reward_funcs, strict=True))
        terms = {name: weights[name] for name, grader in graders.items() if not isinstance(grader, nn.Module)}
        if has_own_rollout(plan) or overridden(plan, "rewards"):
            terms = {}  # the script plays or shapes its own episodes
        rows = trainer.train_dataset if isinstance(trainer.train_dataset, Dataset) else []
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        copies = copies_of(graders, run, plan, stack) if terms else {}
        return script_bench(rows, copies, terms, functools.partial(reply_ids, tokenizer))

    def user_code(self, trainer: Any) -> dict[str, Any]:
        graders = zip(distinct_names(trainer.reward_func_names), trainer.reward_funcs, strict=True)
        code = {f"reward.{n}": g for n, g in graders if not isinstance(g, nn.Module | ProcessGrader | GraderPool)}
        code |= {"rollout_func": trainer.rollout_func} | {f"tool.{t.__name__}": t for t in standalone_tools(trainer)}
        code |= {f"environment.{name}": make for name, make in (trainer.environment_factories or {}).items()}
        return {name: value for name, value in code.items() if value is not None}


def _add_data(tasks: TaskBinding, data: Any, store: bool) -> None:
    if not isinstance(data, Dataset):
        tasks.bound["data"] = rows_digest(itertools.islice(data, _STREAMED_ROWS))
        tasks.changed_by.append("a streamed data set")
        return

    def rows() -> Iterator[Any]:
        return (plain(row) for batch in data.with_format("arrow").iter(1024) for row in batch.to_pylist())

    tasks.bound["data"] = rows_digest(rows())
    if data.format["type"] is not None or plain(data[0]) != next(rows()):
        tasks.changed_by.append("the data set's format, transform or decoding")
    if store and data.data.nbytes <= LARGEST_STORED_DATA and all(without_credentials(row) == row for row in rows()):
        tasks.inputs[DATA_COPY] = b"".join(canonical(row) + b"\n" for row in rows())


def _add_code(tasks: TaskBinding, name: str, code: Any) -> str | None:
    """Bind `code`. Returns a module that defines it, if one can be written that is whole and holds no secret."""
    binding, definition = bind(code), define(code, format_1.is_left_out)
    tasks.bound |= {value_name(name, value): sha256 for value, sha256 in binding.digests.items()}
    tasks.state[name] = binding.state
    tasks.format_1[name] = digest(definition.format_1)
    tasks.unbound_in_format_1 += definition.guessed_state
    module = None if binding.state or binding.has_secrets else definition.module
    return module if module and scrubbed_source(module, suspects=True) == module else None
