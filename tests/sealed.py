"""Small sealed runs through the drop-in, and a forger who seals and signs again what it has changed."""

import hashlib
import json
import random
from pathlib import Path

import tiny
import twins

import vouchrl
from vouchrl.evidence.files import file_digest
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


def forge(run, change=lambda step, plan: None, weights=None):
    """Apply `change` to each step, then mend every digest, seal and signature. `weights` has new digests by step."""
    plan, record, weights = read_plan(run), read_record(run / "record.json").predicate, weights or {}
    steps = list(read_steps(run, origin(plan)))
    ledger, previous = LedgerWriter(run, origin(plan)), file_digest(run / layout.PLAN)
    for step in steps:
        change(step, plan)
        ledger.append(step.line, [write_part(run, 0, step.episodes)])
        if step.number in layout.sealed_steps(run):
            facts = read_record(layout.kept_seal(run, step.number)).predicate
            facts |= {"previous": previous, "ledger": ledger.position()}
            facts["weights_sha256"] = record["weights_sha256"] = weights.get(step.number, facts["weights_sha256"])
            seal = write_record(run / f"checkpoint-{step.number}", "checkpoint", facts, name=layout.SEAL)
            layout.kept_seal(run, step.number).write_bytes(data := seal.path.read_bytes())
            previous = hashlib.sha256(data).hexdigest()
    write_record(run, "run", record | {"ledger_head": ledger.head, "last_seal": previous}, unsealed=record["unsealed"])
