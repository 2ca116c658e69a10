"""A script's data and graders as a run is bound to them, with the copies that let a stranger grade it again."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from datasets import Dataset
from torch import nn

from vouchrl.core.python_secrets import scrubbed_source
from vouchrl.evidence.canonical import digest, rows_digest
from vouchrl.grading.bindings import bind
from vouchrl.grading.definitions import define
from vouchrl.grading.pool import GraderPool
from vouchrl.grading.process import ProcessGrader
from vouchrl.grading.scores import distinct_names
from vouchrl.runs.plans import value_name
from vouchrl.train import first_release
from vouchrl.train.provenance import Tasks, tensors_digest
from vouchrl.train.recipe_tasks import source_texts, sources_digest

_STREAMED_ROWS = 256

_earlier = collections.defaultdict[tuple[str, str | None], set[str | None]](set)
"""For a bound name and its digest, the digests that it had before training changed it in this process."""


def script_tasks(trainer: Any) -> Tasks:
    """The data set and the reward objects that a script gave the trainer."""
    data, names = trainer.train_dataset, distinct_names(trainer.reward_func_names)
    rows: Iterable[Any]
    if isinstance(data, Dataset):
        rows = (row for batch in data.with_format("arrow").iter(1024) for row in batch.to_pylist())
    else:
        rows = itertools.islice(data, _STREAMED_ROWS)
    tasks = Tasks({"data": rows_digest(rows)}, {}, {}, {"kind": "script", "rewards": names, "graders": []})
    modules = {name: _add_code(tasks, name, code) for name, code in _user_code(trainer).items()}
    for number, (name, grader) in enumerate(zip(names, trainer.reward_funcs, strict=True)):
        source = None
        if isinstance(grader, nn.Module):
            tasks.bound[f"reward.{name}"] = tensors_digest(grader.named_parameters())
        elif isinstance(grader, ProcessGrader | GraderPool):
            tasks.bound[f"reward.{name}"] = digest([grader.name, sources_digest(source_texts(grader), [])])
            tasks.format_1[f"reward.{name}"] = None
            tasks.unbound_in_format_1.append(f"the source of {grader.source}:{grader.name}")
        elif (module := modules[f"reward.{name}"]) is not None:
            source = f"reward-{number}/grader.py"
            tasks.inputs[source] = module.encode()
        tasks.env["graders"].append({"file": source, "name": "grader"})
    tasks.env["single_turn"] = all(name.startswith("reward.") for name in modules)
    tasks.earlier = {name: set(_earlier.get((name, now), ())) for name, now in tasks.bound.items()}
    return tasks


def _user_code(trainer: Any) -> dict[str, Any]:
    """The functions and objects that decide a script's episodes and scores, by their names in the plan."""
    graders = zip(distinct_names(trainer.reward_func_names), trainer.reward_funcs, strict=True)
    code = {f"reward.{name}": g for name, g in graders if not isinstance(g, nn.Module | ProcessGrader | GraderPool)}
    code |= {"rollout_func": trainer.rollout_func} | {f"tool.{t.__name__}": t for t in trainer._standalone_tools}
    code |= {f"environment.{name}": make for name, make in (trainer.environment_factories or {}).items()}
    return {name: value for name, value in code.items() if value is not None}


def _add_code(tasks: Tasks, name: str, code: Any) -> str | None:
    """Bind `code`. Returns a module that defines it, if one can be written that is whole and holds no secret."""
    binding, definition = bind(code), define(code, first_release.is_left_out)
    tasks.bound |= {value_name(name, value): sha256 for value, sha256 in binding.digests.items()}
    tasks.state[name] = binding.state
    tasks.format_1[name] = digest(definition.format_1)
    tasks.unbound_in_format_1 += definition.guessed_state
    module = None if binding.state or binding.has_secrets else definition.module
    return module if module and scrubbed_source(module, suspects=True) == module else None


@contextlib.contextmanager
def following_state(trainer: Any, report: Callable[[list[str]], None]) -> Iterator[Callable[[], object]]:
    """Give `report` the names of the values of the script's graders that changed within the block, if any did.

    They are looked for when the block ends. Until some are found, the yielded function looks for them too.
    A launch binds values as they are before training. This lets the same process resume after training.
    """

    def digests() -> dict[str, str]:
        bindings = {name: bind(code) for name, code in _user_code(trainer).items()}
        return {value_name(name, key): d for name, one in bindings.items() for key, d in one.digests.items()}

    before, reported = digests(), set[str]()

    def look() -> dict[str, str | None]:
        now = digests()
        changed = {name: now.get(name) for name, _ in before.items() ^ now.items()}
        if changed.keys() - reported:
            reported.update(changed)
            report(sorted(reported))
        return changed

    try:
        yield lambda: reported or look()  # a list of all completions would take ever longer to read
    finally:
        for name, after in look().items():
            _earlier[name, after] |= {before.get(name), *_earlier[name, before.get(name)]}
