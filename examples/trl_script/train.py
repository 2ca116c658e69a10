"""A stock TRL script, but for its import of `GRPOTrainer`. Its folder is now a run that resumes and verifies."""

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig

from vouchrl import GRPOTrainer  # was: from trl import GRPOTrainer


def brevity(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [-len(tokens) / 16 for tokens in completion_ids]


topics = ["the sea", "a cat", "rain", "bread", "the moon", "a train", "snow", "music"]
data = Dataset.from_list([{"prompt": [{"role": "user", "content": f"Describe {topic} briefly."}]} for topic in topics])
on_gpu = torch.cuda.is_available()
args = GRPOConfig("runs/brevity", max_steps=4, max_completion_length=16, use_cpu=not on_gpu, bf16=on_gpu)
adapter = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
GRPOTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", brevity, args, data, peft_config=adapter).train()
