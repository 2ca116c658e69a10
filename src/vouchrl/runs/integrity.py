"""Whether a run agrees with itself: its plan, its chain of seals, its ledger, and advantages with rewards."""

from collections import Counter
from pathlib import Path
from typing import Any

from vouchrl.core.errors import MALFORMED, CheckFailed, InputError, described, one_line
from vouchrl.evidence.findings import Findings
from vouchrl.evidence.record import Record, read_record
from vouchrl.runs import layout
from vouchrl.runs.advantages import advantages, exact, weighted, weights_of
from vouchrl.runs.checkpoints import Seal, seal_of
from vouchrl.runs.ledger import BrokenLedger, Row, Step, read_steps
from vouchrl.runs.plans import Plan, origin, read_plan


def check_run(record: Record, findings: Findings) -> None:
    """Check the run's seals and ledger. It trusts the file digests in `record`, which `file_problems` checks."""
    try:
        plan = read_plan(record.path.parent)
        _require(all(record.files.get(n) == d for n, d in plan["files"].items()), "the plan names other input files")
        _check_ledger(record, plan, _check_seals(record, findings), findings)
    except BrokenLedger as error:
        findings.problem(str(error), error.step)
    except CheckFailed as error:
        findings.problem(str(error))
    except InputError as error:
        findings.undecided.append(str(error))
    except MALFORMED as error:
        findings.problem(f"the run is malformed ({described(error)})")


def _require(holds: bool, otherwise: str, step: int | None = None) -> None:
    if not holds:
        raise BrokenLedger(otherwise if step is None else f"step {step}: {otherwise}", step)


def _check_seals(record: Record, findings: Findings) -> dict[int, Seal]:
    """Check the chain of seals, and return each seal by its step."""
    run, seals, added = record.path.parent, {}, list[str]()
    previous = plan_digest = record.files[layout.PLAN]
    present, sealed = set(layout.checkpoint_steps(run)), layout.sealed_steps(run)
    listed = {name.partition("/")[0] for name in record.files if "/" in name}
    if unsealed := [step for step in present - set(sealed) if layout.checkpoint_name(step) in listed]:
        raise CheckFailed(f"{layout.checkpoint_name(min(unsealed))} is not in the chain of seals")
    for step in sealed:
        seal, name = _kept(run, step), layout.checkpoint_name(step)
        facts = seal_of(seal)
        links = (seal.kind, facts["step"], facts["plan"], facts["previous"])
        _require(links == ("checkpoint", step, plan_digest, previous), f"the chain of seals is broken at {name}")
        if name in listed:
            files = {n.removeprefix(f"{name}/"): d for n, d in record.files.items() if n.startswith(f"{name}/")}
            own = {**seal.files, layout.SEAL: seal.sha256}
            _require(own.items() <= files.items(), f"{name} is not as it was sealed")
            added += [f"{name}/{file}" for file in files if file not in own and file != layout.CARD]
        if step == record.predicate["step"]:
            is_same = facts["weights_sha256"] == record.predicate["weights_sha256"]
            _require(is_same, f"the record names other weights than {name}")
        previous, seals[step] = seal.sha256, facts
    _require(previous == record.predicate["last_seal"], "the chain of seals does not end where the record says")
    if sealed:
        findings.checked.append(f"the chain of {len(sealed)} checkpoint{'s' * (len(sealed) > 1)}")
    if pruned := sum(layout.checkpoint_name(step) not in listed for step in sealed):
        findings.not_checked.append(f"the files of {pruned} pruned checkpoint{'s' * (pruned > 1)}")
    if added:
        why = "what was added to checkpoints after they were sealed, which vouchrl never loads and other tools may"
        findings.not_checked.append(f"{why}: {one_line(', '.join(added), 200)}")
    return seals


def _kept(run: Path, step: int) -> Record:
    try:
        return read_record(layout.kept_seal(run, step))
    except CheckFailed as error:
        raise CheckFailed(f"{layout.SEALS}/{error}") from error


def _check_ledger(record: Record, plan: Plan, sealed: dict[int, Seal], findings: Findings) -> None:
    start = origin(plan)
    (head, steps), episodes, uses = start, 0, _Uses(plan["grpo"], start.step)
    if start.step:
        findings.not_checked.append(f"steps 1 to {start.step}: the run began from another trainer's checkpoint there")
    length, may_rise = plan["bound"]["grpo.max_steps"], plan["grpo"]["max_steps"] <= 0
    for step in read_steps(record.path.parent, start):
        steps, head, episodes = step.number, step.position["head"], episodes + len(step.episodes)
        try:
            for rows in step.batches():
                _check_batch(rows, plan, steps, uses.next_batch)
                uses.add(rows)
            uses.spend(step)
        except MALFORMED as error:
            raise BrokenLedger(f"step {steps} is malformed ({described(error)})", steps) from error
        # The schedule follows the run's length, which can rise only where the run was resumed.
        now, seal = step.line["max_steps"], sealed.pop(steps, None)
        is_planned = steps <= now and (now >= length if may_rise else now == length)
        _require(
            is_planned and (not seal or now == seal["length"]["grpo.max_steps"] or plan["grpo"]["max_steps"] <= 0),
            "max_steps is not the run's",
            steps,
        )
        _require(not seal or seal["ledger"] == step.position, "its checkpoint sealed another ledger", steps)
        length, may_rise = now, seal is not None
    ends = (record.predicate["step"], record.predicate["ledger_head"])
    _require(ends == (steps, head) and not sealed, "the ledger does not end where the record says")
    findings.checked.append(f"the ledger's chain over {steps - start.step} steps")
    if plan["own_advantages"]:
        findings.not_checked.append("the advantages: a subclass of the trainer may have computed its own")
    elif episodes:
        findings.checked.append(f"the advantages of {episodes} episodes, computed again from their scores")


def _check_batch(rows: list[Row], plan: Plan, step: int, batch: int) -> None:
    settings, names = plan["grpo"], plan["env"]["rewards"]
    places = [divmod(place, settings["num_generations"]) for place in range(len(rows))]
    found = [(row["id"], row["step"], row["batch"], row["group"], row["sample"]) for row in rows]
    expected = [(f"{batch}/{group}/{sample}", step, batch, group, sample) for group, sample in places]
    _require(found == expected and len(rows) == settings["generation_batch_size"], f"batch {batch} is not whole", step)
    scores = [[row["scores"][name] for name in names] for row in rows]
    for row, own, (advantage, slack) in zip(rows, scores, advantages(scores, settings), strict=True):
        name, reward = f"episode {row['id']}", weighted(exact(own), weights_of(settings, len(names)))
        lengths = {len(row["completion_ids"]), len(row["mask"]), len(row["logprobs"] or row["mask"])}
        _require(len(lengths) == 1, f"{name} has tokens, masks and log-probabilities of different lengths", step)
        total, given = row["reward"], row["advantage"]
        fits = total is None if reward is None else total is not None and abs(total - reward[0]) <= reward[1]
        _require(fits, f"the reward of {name} is not the weighted sum of its scores", step)
        if not plan["own_advantages"]:
            if given is None:
                raise BrokenLedger(f"step {step}: {name} has no advantage", step)
            fits = abs(given - advantage) <= slack + 1e-6
            _require(fits, f"{name} has the advantage {given:.6g}; its group gives {advantage:.6g}", step)


class _Uses:
    """Each episode is trained on `num_iterations` times, before any of a later batch is."""

    def __init__(self, settings: dict[str, Any], first_step: int) -> None:
        self._iterations = settings["num_iterations"]
        micro_steps = first_step * settings["gradient_accumulation_steps"]
        self.next_batch, done = divmod(micro_steps, settings["steps_per_generation"] * self._iterations)
        # A run that begins within a batch samples it afresh, and trains on only what remained of it.
        self._cut_short = f"{self.next_batch}/" if done else None
        self._left: Counter[str] = Counter()
        self._newest: list[str] = []

    def add(self, rows: list[Row]) -> None:
        self._newest, self.next_batch = [row["id"] for row in rows], self.next_batch + 1
        self._left.update(dict.fromkeys(self._newest, self._iterations))

    def spend(self, step: Step) -> None:
        for names in step.line["micro_batches"]:
            _require(len(set(names)) == len(names), "a micro-batch holds an episode twice", step.number)
            self._left.subtract(names)
        newest = set(self._newest)
        for name in [name for name in self._left if self._cut_short and str(name).startswith(self._cut_short)]:
            if name not in newest:
                self._left[name] = min(self._left[name], 0)
        if wrong := [name for name, left in self._left.items() if left < 0 or (left and name not in newest)]:
            how = f"episode {one_line(str(wrong[0]), 40)} is not trained on as often as the settings say"
            raise BrokenLedger(f"step {step.number}: {how}", step.number)
        self._left = +self._left
