"""Several runs of a recipe under one torchrun, to import torch only once. It ends with rank 1 killed during a save."""

import functools
import json
import os
import signal
import sys
from pathlib import Path

import sealed
import tiny
import torch.distributed as dist

from vouchrl import VouchError, train
from vouchrl.evidence import files
from vouchrl.train.saved_state import SavedState
from vouchrl.train.trl.samplers import TransformersSampler

RANK, FACTS = int(os.environ["RANK"]), {}
data, server = sys.argv[1:]
model = tiny.folder()  # once the ranks have joined, only the first would save it


def run(out, recipe=data, settings=(), **options):
    try:
        FACTS[out] = train.run(recipe, out=out, set={"grpo.save_steps": 2, **dict(settings)}, no_audit=True, **options)
    except VouchError as error:
        FACTS[out] = {"error": str(error), "exit_code": error.exit_code}
    Path(f"facts-{RANK}.json").write_text(json.dumps(FACTS))


def counted(path, digest=files.file_digest):
    FACTS.setdefault("hashed", []).append(path.name)
    return digest(path)


def collective(self, *arguments, generate=TransformersSampler.sample):
    dist.barrier()  # as with sharded weights or vLLM
    return generate(self, *arguments)


def dying(state, checkpoint, *arguments, save=SavedState.save):
    if RANK == 1 and checkpoint.name == "checkpoint-4":
        os.kill(os.getpid(), signal.SIGKILL)
    save(state, checkpoint, *arguments)


run("unbroken")
run("stopped", stop_after_step=1)
files.file_digest, plain = counted, files.file_digest
run("stopped")
files.file_digest = plain
refilling = {"env.reward": "rewards.py:uneven", "sampling.refill": 2, "sampling.rest": 2, "grpo.max_steps": 8}
run("refilled", settings=refilling)
run("refilled-in-two", settings=refilling, stop_after_step=5)
run("refilled-in-two", settings=refilling)
run("faulty", settings={"env.reward": "ranks.py:fails_on_one", "env.retries": 0})
late = {"env.reward": "ranks.py:fails_at_step_5", "env.retries": 0, "grpo.save_steps": 3}
run("interrupted", settings=late)
FACTS["sealed"] = sorted(path.name for path in Path("interrupted").glob("checkpoint-*"))
Path("mended").touch()
run("interrupted", settings=late)
run("retried", settings={"env.reward": "ranks.py:fails_once_on_one", "grpo.max_steps": 1})
run("unloadable", settings={"env.reward": "one_sided.py:score"})
run("slow", settings={"probe.max_bytes": "64K", "probe.floor": 1e6})
run("sparse", server, {"env.reset": {"turns": 2, "rewards": [None, 1.0]}, "grpo.per_device_train_batch_size": 2})
trainer = sealed.trainer("one-wrapped", model=model, max_steps=2)
if RANK == 1:
    trainer.model.generate = functools.partial(trainer.model.generate)
trainer.train()
TransformersSampler.sample = collective
run("lockstep", server, {"grpo.fsdp": True, "env.eval_episodes": 3, "env.reset": {"turns": 3}, "env.max_context": 150})
del os.environ["ACCELERATE_USE_FSDP"]  # accelerate sets it for the rest of the process
SavedState.save = dying
run("killed")
