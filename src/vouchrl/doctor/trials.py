"""Short runs of one piece of work, by stock TRL or by our trainer with some of its fast paths."""

import contextlib
import ctypes
import gc
import itertools
import random
import re
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from torch import Tensor
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback, set_seed
from transformers.utils import is_torch_bf16_gpu_available

from vouchrl.doctor.random_model import save_random_model
from vouchrl.train.fast.paths import FastPaths
from vouchrl.train.trl.internals import CHECKPOINTING
from vouchrl.train.trl.trainer import GRPOTrainer


def score(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """The second half of a batch, which is one of its two groups, has no signal."""
    return [sum(ids) % 97 / 97 * (2 * row < len(completion_ids)) for row, ids in enumerate(completion_ids)]


@dataclass
class Trial(TrainerCallback):
    """What one run showed. The gradient and the tokens are those of its first step."""

    trainer: Any
    gradient: Tensor = field(default_factory=lambda: torch.empty(0))
    tokens: dict[str, list[list[int]]] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if not len(self.gradient):
            parts = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
            self.gradient, episodes = torch.cat(parts).float().cpu(), getattr(self.trainer, "episodes", [])
            self.tokens = {name: [getattr(e, name) for e in episodes] for name in ("prompt_ids", "completion_ids")}

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        if args.device.type != "cpu":
            torch.accelerator.synchronize()
        self.seconds.append(time.perf_counter() - self._began)


class Work:
    """Two groups a step, with LoRA. On an accelerator one prompt is long, since long ones take other kernels."""

    def __init__(self, model: str | None, scratch: Path) -> None:
        self.on_cpu, self._scratch, self._numbers = not torch.accelerator.is_available(), scratch, itertools.count()
        self.shape = model or ("135m" if self.on_cpu else "0.5b")
        self.is_bf16 = not self.on_cpu and is_torch_bf16_gpu_available()
        self.lengths, self.group, self.tokens = ((96, 160), 4, 8) if self.on_cpu else ((400, 2100), 8, 32)
        self.model, self._dtype = str(scratch / "model"), torch.bfloat16 if self.is_bf16 else torch.float32
        words, luck = save_random_model(self.shape, Path(self.model), self._dtype)[:2000], random.Random(0)
        prompts = [" ".join(luck.choices(words, k=length)) for length in self.lengths * 3]
        self._data, self._tokenizer = Dataset.from_dict({"prompt": prompts}), AutoTokenizer.from_pretrained(self.model)

    def trial(self, paths: Collection[str] | None, rollout: Callable[..., Any] | None = None, **settings: Any) -> Trial:
        """A trainer that has yet to train: ours with these fast paths alone, or with None stock TRL's."""
        shared = {
            "output_dir": str(self._scratch / f"run-{next(self._numbers)}"), "use_cpu": self.on_cpu,
            "bf16": self.is_bf16, "model_init_kwargs": {"dtype": self._dtype}, CHECKPOINTING: not self.on_cpu,
            "num_generations": self.group, "per_device_train_batch_size": self.group, "gradient_accumulation_steps": 2,
            "max_completion_length": self.tokens, "generation_kwargs": {"min_new_tokens": self.tokens},
            "shuffle_dataset": False, "disable_dropout": True, "router_aux_loss_coef": 0.0, "max_grad_norm": 0.0,
            "learning_rate": 1e-4, "save_strategy": "no", "report_to": "none", "disable_tqdm": True,
        }  # fmt: skip
        set_seed(0)
        adapter = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        parts = {"processing_class": self._tokenizer, "peft_config": adapter, "rollout_func": rollout}
        kind = trl.GRPOTrainer if paths is None else GRPOTrainer
        trainer = kind(self.model, score, trl.GRPOConfig(**shared | settings), self._data, **parts)
        if paths is not None:
            trainer.set_fast_paths(**{name: name in paths for name in FastPaths._fields})
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(trial := Trial(trainer))
        return trial

    def reset_peak(self) -> None:
        gc.collect()
        if not self.on_cpu:
            torch.accelerator.reset_peak_memory_stats()
            return
        with contextlib.suppress(AttributeError, OSError):  # both are Linux's own
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")

    def peak_bytes(self) -> int:
        if not self.on_cpu:
            return int(torch.accelerator.max_memory_allocated())
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
