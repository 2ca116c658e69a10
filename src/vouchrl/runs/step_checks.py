"""The checks that need one step of the ledger alone, made on all cores, and what other checks need of each step."""

import functools
import itertools
import math
import multiprocessing
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from vouchrl.core.episode import Score
from vouchrl.core.errors import MALFORMED, described
from vouchrl.core.seeds import derive_seed
from vouchrl.evidence.canonical import canonical, digest
from vouchrl.runs import layout
from vouchrl.runs.advantages import advantages, exact, weighted, weights_of
from vouchrl.runs.held_out import task_key
from vouchrl.runs.ledger import BrokenLedger, Position, Row, StepLine, read_lines, read_step, require_end
from vouchrl.runs.plans import Plan, groups_of, origin, overridden, refill_of
from vouchrl.runs.schedule import rounds_of, tied_groups, trained_of

_Job = list[tuple[StepLine, Position]] | BrokenLedger
"""Some steps, or a break in the chain, which waits its turn since an earlier step may be broken too."""

_BYTES_PER_JOB = 2**21
_LEAST_JOBS = 4  # for a smaller ledger, starting processes costs more than it saves


class Posed(NamedTuple):
    """What an episode says of its task. The prompt and a script's columns are digests."""

    group: int
    task: int | None
    prompt: str
    columns: str
    reset: dict[str, Any]
    first_score: Score


@dataclass
class CheckedStep:
    line: StepLine
    position: Position
    batches: dict[int, list[Posed]] = field(default_factory=dict)
    trained: dict[int, list[str]] = field(default_factory=dict)
    """For each batch, the episodes that no others replaced."""
    tied: dict[int, set[int]] = field(default_factory=dict)
    """For each batch, the groups without signal."""
    task_keys: set[str] = field(default_factory=set)
    has_signal: bool = False
    faults: dict[str, str] = field(default_factory=dict)
    """The first fault under each claim. Under "own_advantages" is one that a subclass of the trainer may explain."""

    @property
    def number(self) -> int:
        return self.position["step"]


def checked_steps(run: Path, plan: Plan) -> Iterator[CheckedStep]:
    """Each step in order. Raises `BrokenLedger` at the first whose digests or shape are wrong."""
    jobs, work = _jobs(read_lines(run, origin(plan))), functools.partial(_check_job, run, plan)
    size, cores = sum(path.stat().st_size for path in (run / layout.LEDGER).glob("*")), len(os.sched_getaffinity(0))
    is_alone = cores == 1 or size < _LEAST_JOBS * _BYTES_PER_JOB or multiprocessing.current_process().daemon
    last = None
    for last in itertools.chain.from_iterable(map(work, jobs) if is_alone else _on_all_cores(work, jobs, cores)):
        yield last
    require_end(run, origin(plan), last.position if last else None)


def _jobs(lines: Iterable[tuple[StepLine, Position]]) -> Iterator[_Job]:
    job, done = list[tuple[StepLine, Position]](), 0
    try:
        for line, position in lines:
            job.append((line, position))
            if (size := sum(position["bytes"].values())) - done >= _BYTES_PER_JOB:
                yield job
                job, done = [], size
    except BrokenLedger as error:
        yield from (job, error)
    else:
        yield job


def _on_all_cores(work: Any, jobs: Iterable[_Job], cores: int) -> Iterator[list[CheckedStep]]:
    """`map`, with few results waiting at a time. The workers are forked, so the caller's script is not run again."""
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as pool:
        waiting: deque[Future[list[CheckedStep]]] = deque()
        for job in jobs:
            waiting.append(pool.submit(work, job))
            if len(waiting) > 2 * cores:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _check_job(run: Path, plan: Plan, lines: _Job) -> list[CheckedStep]:
    if isinstance(lines, BrokenLedger):
        raise lines
    results = []
    for line, position in lines:
        step = read_step(run, line, position)
        results.append(result := CheckedStep(line, position))
        try:
            for played in step.batches():
                rows, batch = [row for some in rounds_of(played, plan) for row in some], played[0]["batch"]
                result.batches[batch], trained = list(_posed(rows, plan)), trained_of(rows, plan)
                result.trained[batch] = [row["id"] for row in trained]
                tied = result.tied[batch] = tied_groups(rows, plan)
                result.task_keys |= {task_key(row["prompt"]) for row in rows if not row["sample"]}
                result.has_signal |= _has_signal(rows, plan, tied)
                places = _place_faults(rows, plan, step.number, tied)
                for claim, fault in itertools.chain(places, _replaced_faults(rows, plan), _score_faults(trained, plan)):
                    result.faults.setdefault(claim, fault)
        except MALFORMED as error:
            raise BrokenLedger(f"step {step.number} is malformed ({described(error)})", step.number) from error
    return results


def _has_signal(rows: list[Row], plan: Plan, tied: set[int]) -> bool:
    if overridden(plan, "advantages"):
        return any(row["advantage"] != 0 for row in rows)
    return any(row["group"] not in tied for row in rows)


def _posed(rows: list[Row], plan: Plan) -> Iterator[Posed]:
    prompt, prompt_digest, columns = None, "", ""
    for row in rows:
        if row["prompt"] != prompt:
            prompt, prompt_digest = row["prompt"], digest(row["prompt"])
        columns = columns if row["columns"] is None else digest(row["columns"])
        first_score = row["scores"][plan["env"]["rewards"][0]]
        yield Posed(row["group"], row["task"], prompt_digest, columns, row["reset"], first_score)


def _place_faults(rows: list[Row], plan: Plan, step: int, tied: set[int]) -> Iterator[tuple[str, str]]:
    settings, batch, count = plan["grpo"], rows[0]["batch"], groups_of(plan)
    groups = [*range(min(count, len(rows))), *sorted(g + count for g in tied if g // count < refill_of(plan))]
    places = list(itertools.islice(((g, s) for g in groups for s in range(settings["num_generations"])), len(rows) + 1))
    found = [(row["id"], row["step"], row["batch"], row["group"], row["sample"]) for row in rows]
    expected = [(f"{batch}/{group}/{sample}", step, batch, group, sample) for group, sample in places]
    if found != expected or len(rows) < settings["generation_batch_size"]:
        other = ", or it replaces other groups than those without signal" if refill_of(plan) else ""
        yield "tasks", f"batch {batch} is not whole{other}"
    seed = derive_seed(settings["seed"], "train")
    for row in rows:
        if row["seed"] != derive_seed(seed, batch, row["group"], row["sample"]):
            yield "tasks", f"episode {row['id']} has a seed that does not follow from the plan's"
        if len({len(row["completion_ids"]), len(row["mask"]), len(row["logprobs"] or row["mask"])}) != 1:
            yield "text", f"episode {row['id']} has tokens, masks and log-probabilities of different lengths"
        if not {*row["mask"]} <= {0, 1} or any(
            type(t) is not int for t in (*row["prompt_ids"], *row["completion_ids"])
        ):
            yield "text", f"episode {row['id']} has a token or a mask that no sampler gives"
        if "supports" in row and not _may_be_masks(row, settings):
            yield "text", f"episode {row['id']} has sampling masks that vLLM does not give under the plan's settings"


def _may_be_masks(row: Row, settings: dict[str, Any]) -> bool:
    """TRL asks for masks only where it corrects for a cut. Under `top_k` alone, each has that many candidates."""
    has_other_cut = settings["top_p"] < 1 or settings["min_p"] or settings["generation_kwargs"]
    has_other_cut = has_other_cut or settings["vllm_structured_outputs_regex"]
    is_asked = settings["use_vllm"] and settings["vllm_importance_sampling_correction"]
    if not (is_asked and (has_other_cut or settings["top_k"] > 0)) or len(row["supports"]) != len(row["mask"]):
        return False
    least = 1 if has_other_cut else settings["top_k"]
    tokens = zip(row["completion_ids"], row["mask"], row["supports"], strict=False)
    return all(token in ids and len(set(ids)) >= least * is_sampled for token, is_sampled, ids in tokens)


def reward_fault(row: Row, plan: Plan) -> str | None:
    names, total = plan["env"]["rewards"], row["reward"]
    if row["scores"].keys() != set(names):
        return f"episode {row['id']} has scores of other graders than the plan's"
    reward = weighted(exact([row["scores"][name] for name in names]), weights_of(plan["grpo"], len(names)))
    fits = total is None if reward is None else total is not None and abs(total - reward[0]) <= reward[1]
    return None if fits else f"the reward of episode {row['id']} is not the weighted sum of its scores"


def _replaced_faults(rows: list[Row], plan: Plan) -> Iterator[tuple[str, str]]:
    trained = set(map(id, trained_of(rows, plan)))
    for row in (row for row in rows if id(row) not in trained):
        if fault := reward_fault(row, plan):
            yield "advantages", fault
        if row["advantage"] is not None:
            yield "advantages", f"episode {row['id']} was replaced, and has an advantage"


def _score_faults(rows: list[Row], plan: Plan) -> Iterator[tuple[str, str]]:
    scores = [[row["scores"][name] for name in plan["env"]["rewards"]] for row in rows]
    claim = "own_advantages" if overridden(plan, "advantages") else "advantages"
    for row, (advantage, slack) in zip(rows, advantages(scores, plan["grpo"]), strict=True):
        if fault := reward_fault(row, plan):
            yield "advantages", fault
        if (given := row["advantage"]) is None:
            yield claim, f"episode {row['id']} has no advantage"
        elif not abs(given - advantage) <= slack + 1e-6:
            yield claim, f"episode {row['id']} has the advantage {given:.6g}; its group gives {advantage:.6g}"
    yield from ((claim, fault) for fault in _tie_faults(rows, plan))


def _tie_faults(rows: list[Row], plan: Plan) -> Iterator[str]:
    """Where scores tie, dividing by their spread makes rounding large, and Adam would learn from a lie of that size."""
    is_centred_by_group = plan["grpo"]["multi_objective_aggregation"] != "normalize_then_sum"
    for group, members in itertools.groupby(rows, key=lambda row: row["group"]):
        found = {(canonical(row["scores"]), row["reward"], row["advantage"]) for row in members}
        if len(found) > len({scores for scores, _, _ in found}):
            yield f"episodes of group {rows[0]['batch']}/{group} have equal scores and different advantages"
        elif len(found) == 1 and is_centred_by_group and len(plan["env"]["rewards"]) == 1:
            [(_, reward, advantage)] = found
            # A reward of few bits, such as 1 or 0.25, is summed without rounding.
            if advantage and (reward is None or (math.frexp(reward)[0] * 2**8).is_integer()):
                yield f"the episodes of group {rows[0]['batch']}/{group} all tie, and have an advantage"
