"""The run's data, and whether its batches are the tasks that the plan gives. None of this needs torch."""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vouchrl.core.curriculum import Curriculum
from vouchrl.core.errors import MALFORMED, InputError, described
from vouchrl.core.secrets import BLANK, without_credentials
from vouchrl.core.seeds import training_seed
from vouchrl.core.tables import Row, read_table
from vouchrl.core.text import StrPath, counted
from vouchrl.envs.data import Split
from vouchrl.evidence.canonical import digest, plain, rows_digest
from vouchrl.evidence.claims import Claims
from vouchrl.evidence.record import Record, read_record
from vouchrl.gym.rows import row_arguments, row_seed
from vouchrl.runs import held_out, layout
from vouchrl.runs.integrity import check_run, failing
from vouchrl.runs.plans import Plan, groups_of, has_rows, origin, overridden, read_plan, table_reader
from vouchrl.runs.reported import NOT_HELD_OUT, reported_scores
from vouchrl.runs.schedule import Schedule
from vouchrl.runs.step_checks import CheckedStep, Posed
from vouchrl.runs.task_order import TaskOrder

Given = dict[str, tuple[StrPath, list[Row]]]
"""The files that the reader gave, by the digests of their rows."""

NO_DATA = "the run holds no copy of the data that it is bound to; --data FILE gives it"


_KEPT_BY_TRL = ("image", "images", "environment")  # of the columns, under `remove_unused_columns`


def read_given(paths: Sequence[StrPath], run: Path) -> Given:
    return {rows_digest(rows := read_table(Path(path), _columns_of(run))): (path, rows) for path in paths}


def _columns_of(run: Path) -> list[str]:
    """The columns of the run's copy of its data. With them, a file's header is found and spelt as training had it."""
    with contextlib.suppress(OSError, *MALFORMED), (run / layout.INPUTS / layout.DATA_COPY).open("rb") as copy:
        return list(json.loads(copy.readline()).keys())
    return []


def check_without_model(record: Record, claims: Claims, given: Given, may_search: bool = False) -> "TaskCheck | None":
    """All that plain `verify` checks of a run, once its files have been checked. None if the run is not whole."""
    run, files, tasks = record.path.parent, claims["files"], None
    if not claims.any_fails:
        with failing(files):
            plan = read_plan(run)
            with failing(claims["tasks"]):
                tasks = TaskCheck(record, plan, RunData(run, plan, given, may_search, claims), claims)
    if not files.undecided:
        check_run(record, claims, tasks.follow if tasks else lambda step: None)
    if tasks is None or files.problems or files.undecided:
        return None
    with failing(claims["tasks"]):
        tasks.conclude()
    return tasks


class RunData:
    """The rows that a run is bound to, from its own copies or from files that have the same digest."""

    def __init__(self, run: Path, plan: Plan, given: Given, may_search: bool, claims: Claims) -> None:
        """With `may_search`, a recipe's data is also looked for where the run found it."""
        self._plan, self._given, self._may_search = plan, given, may_search
        for sha256, (path, _) in self._given.items():
            if sha256 not in (plan["bound"].get("data"), plan["bound"].get("eval_data")) and "parent" not in plan:
                claims["tasks"].undecided.append(f"tasks: {path} is not data that the run is bound to")
        self.training = self._rows(run / layout.INPUTS / layout.DATA_COPY, "data", claims)
        self.held_out = self._rows(run / layout.INPUTS / layout.HELD_OUT_COPY, "eval_data", claims)
        counts = {"training_tasks": self.training, "held_out_tasks": self.held_out}
        for name, rows in counts.items() if has_rows(plan) else []:
            if rows is not None and len(rows) != plan["env"][name]:
                claims["settings"].problem(f"the plan has another env.{name} than its data")

    def _rows(self, copy: Path, name: str, claims: Claims) -> list[Row] | None:
        env, expected = self._plan["env"], self._plan["bound"].get(name)
        if copy.is_file():
            if rows_digest(rows := [json.loads(line) for line in copy.read_bytes().splitlines()]) == expected:
                return rows
            if BLANK.encode() not in copy.read_bytes():
                claims["settings"].problem(f"{layout.INPUTS}/{copy.name} is not the data that the plan is bound to")
        if expected in self._given:
            return self._given[expected][1]
        with contextlib.suppress(InputError, OSError):
            if expected and self._may_search and env.get(name) and Path(env[name]).is_file():
                rows = read_table(Path(env[name]), _columns_of(copy.parents[1]), encoding=env.get("encoding"))
                return rows if rows_digest(rows) == expected else None
        return None

    def split(self, rows: list[Row]) -> Split:
        env = self._plan["env"]
        return Split.of("the run's data", rows, env["prompt"], env["system_prompt"], table_reader(self._plan))


class TaskCheck:
    """Follows the ledger from step to step. Call `conclude` after its last."""

    def __init__(self, record: Record, plan: Plan, data: RunData, claims: Claims) -> None:
        self._record, self.plan, self.data, self._claims = record, plan, data, claims
        env, rows = plan["env"], data.training
        self._has_columns = "rollout_func" not in plan["bound"]  # which adds its own fields to them
        self._kind, self._size, self._batches = env["kind"], plan["grpo"]["num_generations"], 0
        self._order = TaskOrder(plan, len(rows)) if rows else None
        self._schedule = Schedule.of(plan, len(rows)) if rows and has_rows(plan) else None
        self._prompts = data.split(rows).prompts if rows is not None and self._kind == "data" else None
        self._curriculum = Curriculum(env["curriculum"]) if env.get("curriculum") else None
        self._trained: set[str] = set()
        self._max_steps, self._adopted = 0, origin(plan).step

    def follow(self, step: CheckedStep) -> None:
        self._trained |= step.task_keys if self._kind == "server" else set()
        self._max_steps = step.line["max_steps"]
        # Graders are told the epoch. The first step of an adopted run has the other trainer's.
        if self._order and not step.number - 1 == self._adopted > 0 and not self._has_epoch(step, self._order):
            self._refute("tasks", f"step {step.number} is not in the epoch that the ledger says", step.number)
        for batch, posed in step.batches.items():
            self._batches += 1
            try:
                faults = (self._of_server if self._kind == "server" else self._of_rows)(batch, posed, step.tied[batch])
                claim, fault = next(faults, (None, ""))
            except MALFORMED as error:
                claim, fault = "tasks", f"batch {batch} is malformed ({described(error)})"
            if claim is not None:
                self._refute(claim, f"step {step.number}: {fault}", step.number)

    @staticmethod
    def _has_epoch(step: CheckedStep, order: TaskOrder) -> bool:
        epoch = step.line.get("epoch")
        return isinstance(epoch, int | float) and abs(epoch - order.epoch_before(step.number)) < 1e-9

    def _refute(self, claim: str, fault: str, step: int | None) -> None:
        if code := overridden(self.plan, claim):
            self._claims[claim].cannot(f"{code} chose them; {fault}")
        elif not self._claims[claim].problems:
            self._claims[claim].problem(fault, step)

    def _of_server(self, batch: int, posed: list[Posed], tied: set[int]) -> Iterator[tuple[str, str]]:
        scenario = {"scenario_id": self._curriculum.current} if self._curriculum else {}
        numbers, rows = self._row_numbers(batch, tied), self.data.training or []
        for episode in posed if numbers or not has_rows(self.plan) else []:
            task = numbers[episode.group] if numbers else training_seed(self.plan["grpo"]["seed"], batch, episode.group)
            is_reset, group = self.plan["env"].get("protocol") != "nemo_gym", episode.group
            own = (
                {"seed": row_seed(task, False), **row_arguments(rows[task])} if numbers and is_reset else {"seed": task}
            )
            # The ledger and the plan both leave secrets out, but need not have found the same ones.
            reset = {**scenario, **self.plan["env"]["reset"], **own} if is_reset else {}
            if (episode.task, episode.columns) != (task, digest({})) or (
                episode.reset != reset and BLANK not in str(episode.reset)
            ):
                yield "tasks", f"group {batch}/{group} was not reset with the seed and arguments that the plan gives"
        for episode in posed:
            if self._curriculum and episode.first_score is not None and episode.group < groups_of(self.plan):
                self._curriculum.add(scenario["scenario_id"], episode.first_score)

    def _row_numbers(self, batch: int, tied: set[int]) -> dict[int, int] | None:
        """Each group's row, if the data is at hand."""
        if self._order is None:
            return None
        due = self._order.rows(batch)
        return self._schedule.whole_batch(batch, due, tied) if self._schedule else dict(enumerate(due))

    def _of_rows(self, batch: int, posed: list[Posed], tied: set[int]) -> Iterator[tuple[str, str]]:
        numbers = self._row_numbers(batch, tied)
        for first in range(0, len(posed), self._size):
            episodes, group = posed[first : first + self._size], posed[first].group
            name = f"group {batch}/{group}"
            if len({(e.task, self._has_columns and e.columns) for e in episodes}) > 1 or any(e.reset for e in episodes):
                yield "tasks", f"the episodes of {name} are not of one task"
            if numbers is None:
                continue
            number, prompts = numbers[group], {episode.prompt for episode in episodes}
            if self._kind == "data" and (episodes[0].task, episodes[0].columns) != (number, digest({})):
                yield "tasks", f"{name} is of row {episodes[0].task}, where the plan's order gives row {number}"
            elif self._prompts is not None and prompts != {digest(plain(self._prompts[number]))}:
                yield "text", f"the prompt of {name} is not that of its row, {number}"
            elif self._kind == "script":
                yield from self._of_script_row(name, number, episodes[0], prompts)

    def _of_script_row(self, name: str, number: int, episode: Posed, prompts: set[str]) -> Iterator[tuple[str, str]]:
        rows = self.data.training or []
        kept = _KEPT_BY_TRL if self.plan["grpo"]["remove_unused_columns"] else rows[number].keys() - {"prompt"}
        columns = without_credentials(plain({key: value for key, value in rows[number].items() if key in kept}))
        has_columns = episode.columns == digest(columns) or not self._has_columns
        # An environment adds its first observation to the prompt.
        is_added_to = any(key.startswith("environment.") for key in self.plan["bound"])
        has_prompt = is_added_to or prompts == {digest(plain(rows[number]["prompt"]))}
        if not has_prompt and has_columns and not prompts & {digest(plain(row["prompt"])) for row in rows}:
            yield "text", f"the prompt of {name} is not that of its row, {number}"
        elif not (has_prompt and has_columns) or episode.task is not None:
            yield "tasks", f"{name} is not of row {number}, which the plan's order gives"

    def conclude(self) -> None:
        claim = self._claims["tasks"]
        if self._order and self.plan["grpo"]["max_steps"] <= 0 and self._batches:
            self._check_epochs(self._order)
        if (self._kind == "script" or has_rows(self.plan)) and self.data.training is None:
            own = overridden(self.plan, "tasks")
            claim.cannot(f"{own} chose them" if own and "overrides" in self.plan else NO_DATA)
            if self._claims["text"].is_required:
                self._claims["text"].cannot("without the data, prompts cannot be compared with their rows")
        elif not self._batches:
            claim.not_made("the ledger has no episodes")
        elif not claim.problems:
            claim.holds(f"the tasks and seeds of {counted(self._batches, 'batch')}, derived again from the plan")
        if self._kind != "script" and reported_scores(self._record):
            self._check_held_out()

    def _check_epochs(self, order: TaskOrder) -> None:
        run, epochs = self._record.path.parent, self.plan["grpo"]["num_train_epochs"]
        for step in layout.sealed_steps(run)[-1:]:
            epochs = read_record(layout.kept_seal(run, step)).predicate["length"]["grpo.num_train_epochs"]
        planned = math.ceil(epochs * order.steps_per_epoch)
        is_sealed = self._record.predicate["step"] in layout.sealed_steps(run)  # otherwise it may have been extended
        if self._max_steps < planned or (is_sealed and self._max_steps > planned):
            self._refute("tasks", f"{self._max_steps} steps are not the {epochs} epochs that the plan says", None)

    def _check_held_out(self) -> None:
        claim, data, count = self._claims["held_out_tasks"], self.data, self.plan["env"]["held_out_tasks"]
        if self._kind == "server":
            if played := held_out.kept_episodes(self._record.path.parent):
                self.judge_server_tasks(played)
        elif data.training is None or data.held_out is None:
            claim.cannot(NO_DATA)
        else:
            trained = set(map(held_out.task_key, self._prompts or []))
            self._judge(sum(held_out.task_key(p) in trained for p in data.split(data.held_out).prompts), count)
        if self._adopted and "parent" not in self.plan:
            claim.cannot("what the other trainer's steps were trained on is not in the run")

    def judge_server_tasks(self, played: dict[str, list[Any]]) -> None:
        """`played` has the held-out episodes of each score."""
        self._judge(held_out.seen_by_server(played, self._trained), self.plan["env"]["held_out_tasks"])

    def _judge(self, seen: int, count: int) -> None:
        claim, overlap = self._claims["held_out_tasks"], f"{seen} of the {count} held-out tasks are training tasks too"
        said = {(score.get("held_out"), score.get("trained_on")) for score in reported_scores(self._record).values()}
        is_unsaid = said == {(None, None)}  # as in the first release, which called every score held out
        if seen:
            self._claims.warnings.append(f"{NOT_HELD_OUT}: {overlap}")
        if said != {(not seen, seen)} and not (is_unsaid and not (seen and claim.is_required)):
            claim.problem(f"{overlap}, and the record says otherwise")
        elif seen:
            claim.cannot(f"{overlap}, so the scores do not show what the model does on new ones")
        else:
            claim.holds(f"none of the {count} held-out tasks is among those of training")
