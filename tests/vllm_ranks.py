"""A recipe, and a script with a tool, on two ranks with real vLLM, in tensor-parallel groups of the given size."""

import os
import sys

import sealed
import tiny
import twins
import vllm_on_cpu  # noqa: F401
from datasets import Dataset
from trl.chat_template_utils import qwen3_chat_template
from trl.trainer import grpo_trainer

from vouchrl import GRPOTrainer, train

recipe, size = sys.argv[1], int(sys.argv[2])
settings = {"grpo.vllm_tensor_parallel_size": size, "grpo.per_device_train_batch_size": 2, "grpo.save_steps": 1}
train.run(recipe, out="unbroken", set=settings, no_audit=True)
train.run(recipe, out="resumed", set=settings, no_audit=True, stop_after_step=1)
train.run(recipe, out="resumed", set=settings, no_audit=True)


def ping() -> str:
    """Answer."""
    return "pong"


def parse(tokenizer, ids, **_):
    """The first rank's replies call a tool, so the two ranks take different numbers of turns."""
    call = {"type": "function", "function": {"name": "ping", "arguments": {}}}
    return {"role": "assistant", "content": "", **({"tool_calls": [call]} if os.environ["RANK"] == "0" else {})}


grpo_trainer.parse_response = parse
args = twins.config(
    output_dir="tools", use_vllm=True, vllm_tensor_parallel_size=size, vllm_max_model_length=1024,
    per_device_train_batch_size=2, max_completion_length=200, generation_kwargs={"max_tokens": 4},
    max_tool_calling_iterations=1,
)  # fmt: skip
data = Dataset.from_dict({"prompt": [[{"role": "user", "content": "go"}]] * 2})
tokenizer = tiny.tokenizer(qwen3_chat_template)
GRPOTrainer(sys.argv[3], sealed.varied, args, data, processing_class=tokenizer, tools=[ping]).train()
