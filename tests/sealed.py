"""Small sealed runs through the drop-in, and a forger who seals and signs again what it has changed."""

import copy
import json
import random
import shutil
from itertools import pairwise
from pathlib import Path

import tiny
import twins

import vouchrl
from vouchrl.evidence.canonical import digest
from vouchrl.evidence.files import entries, file_digest, file_digests
from vouchrl.evidence.record import read_record, write_record
from vouchrl.runs import layout
from vouchrl.runs.advantages import advantages
from vouchrl.runs.ledger import LedgerWriter, read_steps, write_part
from vouchrl.runs.plans import origin, read_plan

MODULUS = 97


def varied(completion_ids, prompts, **_):
    return [(sum(ids) + len(prompt)) % MODULUS / MODULUS for ids, prompt in zip(completion_ids, prompts, strict=True)]


def restless(completion_ids, **_):
    """Draws on the global random state, which a resume must therefore restore."""
    return [random.random() for _ in completion_ids]


def trainer(out, rewards=varied, model=None, prompts=None, adapter=None, kind=None, **settings):
    defaults = {
        "output_dir": str(out), "max_steps": 6, "per_device_train_batch_size": 8, "max_completion_length": 6,
        "save_strategy": "steps", "save_steps": 3, "max_grad_norm": 1.0,
    }  # fmt: skip
    prompts = prompts or [f"task {number}" for number in range(6)]
    peft = None if adapter is None else twins.lora(**adapter)
    return twins.build(
        kind or vouchrl.GRPOTrainer, model or tiny.folder(), rewards, prompts, peft, **defaults | settings
    )


def train(out, *arguments, how=None, **settings):
    made = trainer(out, *arguments, **settings)
    made.train(**(how or {}))
    return made


def outcome(run):
    """All that two equal runs must share."""
    weights = read_record(Path(run) / "record.json").predicate["weights_sha256"]
    return weights, *(path.read_bytes() for path in sorted((Path(run) / layout.LEDGER).iterdir(), reverse=True))


def events(run, name):
    lines = [json.loads(line) for line in (Path(run) / layout.LOG).read_text().splitlines()]
    return [event for event in lines if event["event"] == name]


def rescore(rows, plan):
    """Make rewards and advantages fit changed scores."""
    scores = [[row["scores"][name] for name in plan["env"]["rewards"]] for row in rows]
    for row, own, (advantage, _) in zip(rows, scores, advantages(scores, plan["grpo"]), strict=True):
        row.update(reward=sum(own), advantage=advantage)


def forge(run, change=None, weights=None, *, plan=None, seal=None, record=None):
    """Edit a run, then mend every digest, seal and signature, as its owner could.

    `change` edits each step and `plan`, `seal` and `record` their own JSON. `weights` has new digests by step.
    """
    old, facts, weights = read_plan(run), read_record(run / "record.json").predicate, weights or {}
    steps, new = list(read_steps(run, origin(old))), read_plan(run)
    new["files"] = file_digests(
        run, [name for name in entries(run) if name.startswith(("inputs/", "start/", "adopted/"))]
    )
    plan and plan(new)
    (run / layout.PLAN).write_text(json.dumps(new))
    ledger = LedgerWriter(run, origin(old)._replace(head=digest(new["bound"])))
    previous = planned = file_digest(run / layout.PLAN)
    for step in steps:
        change and change(step, old)
        share = len(step.episodes) // len(step.line["parts"])
        cuts = [rank * share for rank in range(len(step.line["parts"]))] + [None]
        ledger.append(step.line, [write_part(run, n, step.episodes[a:b]) for n, (a, b) in enumerate(pairwise(cuts))])
        if step.number in layout.sealed_steps(run):
            own = read_record(layout.kept_seal(run, step.number)).predicate
            own |= {"previous": previous, "plan": planned, "ledger": copy.deepcopy(ledger.position())}
            own["weights_sha256"] = facts["weights_sha256"] = weights.get(step.number, own["weights_sha256"])
            seal and seal(own)
            previous = _signed(run / f"checkpoint-{step.number}", own, layout.SEAL)
            shutil.copy(run / f"checkpoint-{step.number}" / layout.SEAL, layout.kept_seal(run, step.number))
    facts |= {"ledger_head": ledger.head, "last_seal": previous}
    record and record(facts)
    _signed(run, facts, "record.json")


def _signed(folder, predicate, name):
    return write_record(folder, predicate["kind"], predicate, name=name, unsealed=predicate["unsealed"]).sha256


def statuses(result):
    return {claim["name"]: claim["status"] for claim in result["claims"]}
