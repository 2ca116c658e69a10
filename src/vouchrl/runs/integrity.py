"""Whether a run agrees with itself: its plan, its chain of seals, its ledger, and advantages with rewards."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vouchrl.core.errors import MALFORMED, CheckFailed, InputError, described, one_line
from vouchrl.core.text import counted
from vouchrl.evidence.claims import Claim, Claims
from vouchrl.evidence.record import Record, read_record
from vouchrl.runs import layout
from vouchrl.runs.checkpoints import Seal, seal_of
from vouchrl.runs.ledger import BrokenLedger
from vouchrl.runs.model_files import check_model_files
from vouchrl.runs.plan_agreement import disagreements
from vouchrl.runs.plans import LENGTH, Plan, has_own_rollout, origin, overridden, read_plan, why_not_exact
from vouchrl.runs.reported import check_reported_alarms, check_reported_audit, check_reported_scores
from vouchrl.runs.step_checks import CheckedStep, checked_steps

Follower = Callable[[CheckedStep], None]

_INPUTS = (layout.INPUTS, layout.START, layout.ADOPTED)

_NO_SIGNAL = "no step had signal: each group's scores tied, so the rewards taught the model nothing"


@contextmanager
def failing(claim: Claim) -> Iterator[None]:
    """Within the block, a run that is damaged or malformed fails `claim`."""
    try:
        yield
    except BrokenLedger as error:
        claim.problem(str(error), error.step)
    except CheckFailed as error:
        claim.problem(str(error))
    except InputError as error:
        claim.undecided.append(str(error))
    except MALFORMED as error:
        claim.problem(f"the run is malformed ({described(error)})")


def check_run(record: Record, claims: Claims, follow: Follower = lambda step: None) -> None:
    """Check all that needs no data, model or grader, and give each step of the ledger to `follow`.

    It trusts the file digests in `record`, which `file_problems` checks.
    """
    with failing(files := claims["files"]):
        plan = read_plan(record.path.parent)
        inputs = {name: sha256 for name, sha256 in record.files.items() if name.partition("/")[0] in _INPUTS}
        _require(plan["files"] == inputs, "the plan names other input files")
        own = [name for name in map(str, record.predicate["unsealed"]) if layout.is_evidence(record.path.parent, name)]
        _require(not own, f"the record leaves {one_line(', '.join(own))} outside its seal")
        _check_ledger(record, plan, _check_seals(record, files), claims, follow)
    if files.problems or files.undecided:
        return
    with failing(files):
        check_reported_alarms(record, claims)
    with failing(claims["settings"]):
        for disagreement in disagreements(record, plan):
            claims["settings"].problem(disagreement)
    with failing(claims["model"]):
        check_model_files(record, plan, claims["model"])
    with failing(claims["audit"]):
        check_reported_audit(record, plan, claims)
    with failing(claims["held_out_scores"]):
        check_reported_scores(record, plan, claims)


def _require(holds: bool, otherwise: str, step: int | None = None) -> None:
    if not holds:
        raise BrokenLedger(otherwise if step is None else f"step {step}: {otherwise}", step)


def _check_seals(record: Record, claim: Claim) -> dict[int, Seal]:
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
        _require(seal.predicate["unsealed"] in ([], [layout.CARD]), f"{name} leaves files outside its seal")
        if name in listed:
            files = {n.removeprefix(f"{name}/"): d for n, d in record.files.items() if n.startswith(f"{name}/")}
            own = {**seal.files, layout.SEAL: record.files[f"{layout.SEALS}/{step}.json"]}
            _require(own.items() <= files.items(), f"{name} is not as it was sealed")
            added += [f"{name}/{file}" for file in files if file not in own and file != layout.CARD]
        if step == record.predicate["step"]:
            is_same = facts["weights_sha256"] == record.predicate["weights_sha256"]
            _require(is_same, f"the record names other weights than {name}")
        previous, seals[step] = seal.sha256, facts
    _require(previous == record.predicate["last_seal"], "the chain of seals does not end where the record says")
    if sealed:
        claim.checked.append(f"the chain of {counted(len(sealed), 'checkpoint')}")
    if pruned := sum(layout.checkpoint_name(step) not in listed for step in sealed):
        claim.not_checked.append(f"the files of {counted(pruned, 'pruned checkpoint')}")
    if added:
        why = "what was added to checkpoints after they were sealed, which vouchrl never loads and other tools may"
        claim.not_checked.append(f"{why}: {one_line(', '.join(added), 200)}")
    return seals


def _kept(run: Path, step: int) -> Record:
    try:
        return read_record(layout.kept_seal(run, step))
    except CheckFailed as error:
        raise CheckFailed(f"{layout.SEALS}/{error}") from error


def _check_ledger(record: Record, plan: Plan, sealed: dict[int, Seal], claims: Claims, follow: Follower) -> None:
    start = origin(plan)
    (head, steps), episodes, has_signal, is_own = start, 0, False, False
    uses, lengths, changed = _Uses(plan, start.step), _Lengths(plan), list[int]()
    for step in checked_steps(record.path.parent, plan):
        steps, head, seal = step.number, step.position["head"], sealed.pop(step.number, None)
        _require(not seal or seal["ledger"] == step.position, "its checkpoint sealed another ledger", steps)
        episodes, has_signal = episodes + sum(map(len, step.trained.values())), has_signal or step.has_signal
        changed += [steps] * ("sampling" in step.line)
        try:
            faults = {"tasks": uses.fault(step), "settings": lengths.fault(step, seal)}
        except MALFORMED as error:
            raise BrokenLedger(f"step {steps} is malformed ({described(error)})", steps) from error
        for name, fault in [*step.faults.items(), *faults.items()]:
            if name == "own_advantages":
                claims["advantages"].cannot(f"{overridden(plan, 'advantages')} computed them; at step {steps}, {fault}")
                is_own = True
            elif fault and not claims[name].problems:
                claims[name].problem(f"step {steps}: {fault}", steps)
        if not claims["tasks"].problems:
            follow(step)
    ends = (record.predicate["step"], record.predicate["ledger_head"])
    _require(ends == (steps, head) and not sealed, "the ledger does not end where the record says")
    statuses = ["failed", "finished" if steps >= lengths.now > 0 else "stopped"]
    _require(record.predicate["status"] in statuses or steps == start.step, "the record's status is not the ledger's")
    claims["files"].checked.append(f"the ledger's chain over {counted(steps - start.step, 'step')}")
    if episodes and not is_own and not claims["advantages"].problems:
        claims["advantages"].holds(f"the advantages of {episodes} episodes, computed again from their scores")
    elif not episodes:
        claims["advantages"].not_made("the ledger has no episodes")
    if episodes and not has_signal:
        claims.warnings.insert(0, _NO_SIGNAL)
    if plan["grpo"]["use_vllm"] and not has_own_rollout(plan):
        claims["samples"].not_made("vLLM draws from its seeds in a way that only the same engine can repeat")
    if plan["grpo"]["use_vllm"]:
        claims.warnings.append(
            "vLLM sampled, so nothing shows that its tokens, and any sampling masks, were not picked"
        )
    if why := why_not_exact(plan):
        claims.warnings.append(why)
    if changed:
        text = f"{counted(len(changed), 'step')}, from step {changed[0]} on, did not sample as the plan says"
        claims.warnings.append(text)
        claims["settings"].cannot(f"{text}, and a callback can choose samples by choosing such settings")
    if jobs := [job for job in ("rewards", "advantages") if overridden(plan, job)]:
        claims.warnings.append(f"the script may compute its own {' and '.join(jobs)}, with code that is not in the run")
    if start.step and not plan.get("parent"):
        claims["start"].cannot(f"steps 1 to {start.step}: the run began from another trainer's checkpoint there")


class _Lengths:
    """The schedule follows the run's length, which can rise only where the run was resumed."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._is_by_epochs = plan, plan["grpo"]["max_steps"] <= 0
        self.now, self._may_rise = plan["grpo"]["max_steps"], self._is_by_epochs

    def fault(self, step: CheckedStep, seal: Seal | None) -> str | None:
        before, self.now, bound = self.now, step.line["max_steps"], self._plan["bound"]
        is_planned = step.number <= self.now and (self.now >= before if self._may_rise else self.now == before)
        self._may_rise = seal is not None
        if seal is not None:
            is_planned &= all(seal["length"][name] >= bound[name] for name in LENGTH)
            is_planned &= seal["length"]["grpo.max_steps"] == (bound[LENGTH[0]] if self._is_by_epochs else self.now)
        if "sampling" in step.line and self._plan["env"]["kind"] != "script":
            return "it was not sampled as the plan says, and a recipe has no callback that could change that"
        if len(step.line["parts"]) != bound["world_size"]:
            return "it was written by another number of ranks than the plan's"
        return None if is_planned else "max_steps is not the run's"


class _Uses:
    """Each episode is trained on `num_iterations` times, before any of a later batch is."""

    def __init__(self, plan: Plan, first_step: int) -> None:
        settings: dict[str, Any] = plan["grpo"]
        self._settings, self._iterations = settings, settings["num_iterations"]
        self._most = settings["gradient_accumulation_steps"] * plan["bound"]["world_size"]
        micro_steps = first_step * settings["gradient_accumulation_steps"]
        self._next_batch, done = divmod(micro_steps, settings["steps_per_generation"] * self._iterations)
        # A run that begins within a batch samples it afresh, and trains on only what remained of it.
        self._cut_short = f"{self._next_batch}/" if done else None
        self._left: Counter[str] = Counter()
        self._newest: set[str] = set()

    def fault(self, step: CheckedStep) -> str | None:
        for batch, trained in step.trained.items():
            if batch != self._next_batch:
                return f"it has batch {batch} where batch {self._next_batch} is due"
            self._newest, self._next_batch = set(trained), batch + 1
            self._left.update(dict.fromkeys(self._newest, self._iterations))
        if not 0 < len(step.line["micro_batches"]) <= self._most:
            return "it has another number of micro-batches than the settings say"
        for names in step.line["micro_batches"]:
            if not len(set(names)) == len(names) == self._settings["per_device_train_batch_size"]:
                return "a micro-batch holds an episode twice, or is not of the planned size"
            self._left.subtract(names)
        for name in [name for name in self._left if self._cut_short and str(name).startswith(self._cut_short)]:
            if name not in self._newest:
                self._left[name] = min(self._left[name], 0)
        wrong = [name for name, left in self._left.items() if left < 0 or (left and name not in self._newest)]
        self._left = +self._left
        return (
            f"episode {one_line(str(wrong[0]), 40)} is not trained on as often as the settings say" if wrong else None
        )
