"""On this device and a model of a real shape: our gradient beside stock TRL's, a resume, and a replay."""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
import trl
from arms import MODEL, SAMPLES, words
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback

import vouchrl
from vouchrl.verify import verify

PRECISIONS = {
    "float32": {"bf16": False},
    "bf16": {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}},
}


def noise(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) % 97 / 97 for ids in completion_ids]


def build(kind: Any, options: argparse.Namespace, folder: Path, settings: dict[str, Any], **more: Any) -> Any:
    args = trl.GRPOConfig(
        str(folder), use_cpu=not torch.accelerator.is_available(), disable_dropout=True, disable_tqdm=True,
        per_device_train_batch_size=2 * SAMPLES, num_generations=SAMPLES, max_completion_length=options.tokens,
        learning_rate=1e-4, **settings | options.both,
    )  # fmt: skip
    data = Dataset.from_dict({"prompt": [words(row, 300 + 17 * row) for row in range(8)]})
    torch.manual_seed(0)
    adapter = LoraConfig(r=16, target_modules="all-linear")
    trainer = kind(options.model, noise, args, data, peft_config=adapter, **more)
    trainer.remove_callback(PrinterCallback)
    return trainer


def gradient(kind: Any, options: argparse.Namespace, folder: Path, settings: dict[str, Any]) -> torch.Tensor:
    """One step's gradient, on completions that are the same for every trainer."""
    found = []

    class Keep(TrainerCallback):
        def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
            found.append(torch.cat([p.grad.flatten().float() for p in model.parameters() if p.requires_grad]))

    def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
        made = [random.Random(row).choices(range(100, 9000), k=options.tokens) for row in range(len(prompts))]
        return {"prompt_ids": trainer.processing_class(prompts)["input_ids"], "completion_ids": made, "logprobs": None}

    settings = settings | {"max_steps": 1, "max_grad_norm": 0.0, "save_strategy": "no"}
    build(kind, options, folder, settings, rollout_func=rollout, callbacks=[Keep()]).train()
    return found[0]


def resumes_exactly(options: argparse.Namespace, folder: Path, settings: dict[str, Any]) -> bool:
    def weights(name: str, **how: Any) -> str:
        trainer = build(vouchrl.GRPOTrainer, options, folder / name, settings | {"max_steps": 4})
        trainer.train(**how)
        return trainer.outcome["weights_sha256"]

    weights("resumed", stop_after_step=2)
    return weights("resumed") == weights("unbroken")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precision", choices=PRECISIONS)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=48, help="in each completion")
    parser.add_argument("--both", type=json.loads, default={}, help="GRPOConfig fields for both trainers, as JSON")
    options = parser.parse_args()
    settings = PRECISIONS[options.precision]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        exact = gradient(trl.GRPOTrainer, options, folder / "exact", PRECISIONS["float32"])
        for name, kind in {"stock": trl.GRPOTrainer, "vouchrl": vouchrl.GRPOTrainer}.items():
            first, second = (gradient(kind, options, folder / f"{name}-{n}", settings) for n in range(2))
            print(
                f"{name} in {options.precision}: {(first - exact).norm() / exact.norm():.1e} from stock's float32 "
                f"gradient, and {(first - second).norm() / first.norm():.1e} from its own second run",
                flush=True,
            )
        print(f"stopped and resumed equals unbroken: {resumes_exactly(options, folder, settings)}")
        result = verify(folder / "resumed", full=True)
        print("verify --full:", *(result[name] for name in ("verdict", "problems", "undecided", "unseen")))


if __name__ == "__main__":
    main()
