"""A recipe on two ranks with real vLLM, in tensor-parallel groups of the given size."""

import json
import os
import sys
from pathlib import Path

import vllm_on_cpu  # noqa: F401

from vouchrl import train

recipe, size = sys.argv[1], int(sys.argv[2])
settings = {"grpo.vllm_tensor_parallel_size": size, "grpo.per_device_train_batch_size": 2, "grpo.save_steps": 1}
results = {"unbroken": train.run(recipe, out="unbroken", set=settings, no_audit=True)}
train.run(recipe, out="resumed", set=settings, no_audit=True, stop_after_step=1)
results["resumed"] = train.run(recipe, out="resumed", set=settings, no_audit=True)
Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(results))
