"""Holding each fast path to stock TRL on this device: its gradient, resume, replay, time and memory."""

import contextlib
import logging
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from vouchrl.core.errors import Fault, described
from vouchrl.doctor.trials import Work
from vouchrl.runs.layout import checkpoint_name
from vouchrl.train.fast.paths import FastPaths
from vouchrl.train.fast.qualified import device_name, mark_of, set_qualified
from vouchrl.train.rounding import MARGIN, SAME_GRADIENT, other_rounding
from vouchrl.verify import verify

Row = dict[str, Any]

# Each row's paths. Skipping and regrouping are switched off with the packed loss, so they are measured on top of it.
_ROWS = {
    "sampler": ("sampler",),
    "packed_loss": ("packed_loss",),
    "skipping": ("packed_loss", "skipping"),
    "regrouping": ("packed_loss", "regrouping"),
    "all": FastPaths._fields,
}
_FIGURES = ("agrees", "gradient", "gradient_allowed", "resume", "replay", "speed", "memory", "reason")
_TIMED_STEPS = 3

log = logging.getLogger(__name__)


def qualify(model: str | None) -> dict[str, Any]:
    """The trainer does not check again on its first batch a path that agrees here."""
    with tempfile.TemporaryDirectory() as scratch, _set_apart(Path(scratch)):
        judge = _Judge(Work(model, Path(scratch)))
        rows = [{"name": name, **dict.fromkeys(_FIGURES)} for name in _ROWS]
        # Deterministic kernels stay on once a run has asked for them, and are slower, so all timing comes first.
        for what, check in (("gradient, time and memory", judge.measure), ("resume and replay", judge.repeat)):
            for row in rows:
                if row["reason"] is None:
                    log.info("%s: %s", row["name"], what)
                    _attempt(check, row)
    for name, row in zip(_ROWS, rows, strict=True):
        if mark := judge.marks.get(name):
            set_qualified(mark, bool(row["agrees"]))
    verdicts = {row["agrees"] for row in rows}
    verdict = "fail" if False in verdicts else "pass" if True in verdicts else "inconclusive"
    return {"verdict": verdict, **judge.about, "paths": rows}


@contextlib.contextmanager
def _set_apart(scratch: Path) -> Iterator[None]:
    """The runs get a key of their own, fetch and report nothing, and keep their warnings to themselves."""
    own = {"VOUCHRL_KEY": str(scratch / "signing.key"), "TRL_EXPERIMENTAL_SILENCE": "1"}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, own))
        stack.enter_context(mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True))
        stack.enter_context(mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True))
        stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        for logger in (logging.getLogger(f"vouchrl.{name}") for name in ("runs", "train", "verify")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _attempt(check: Callable[[Row], str | None], row: Row) -> None:
    try:
        fault = check(row)
    except Exception as error:  # a kernel that does not fit the device may raise anything
        fault = f"it raises {described(error)}"
    if row["reason"] is None:
        row.update(agrees=fault is None, reason=fault)


class _Judge:
    """Each check fills in its figures, and returns the first way in which the row's paths are wrong."""

    def __init__(self, work: Work) -> None:
        self._work, self.marks = work, dict[str, Path]()
        log.info("stock TRL: time and memory")
        try:
            work.reset_peak()
            (stock := work.trial(None, max_steps=_TIMED_STEPS)).trainer.train()
        except Exception as error:
            raise Fault(f"stock TRL does not train this model on this device: {described(error)}") from error
        self._seconds, self._peak = min(stock.seconds[1:]), work.peak_bytes()
        self._precision = "bfloat16" if work.is_bf16 else "float32"
        self.about = {
            "device": device_name(stock.trainer.args.device),
            "packages": {name: version(name) for name in ("torch", "transformers", "trl")},
            "model": {"shape": work.shape, "type": stock.trainer.model.config.model_type, "dtype": self._precision},
            "work": {"prompt_tokens": work.lengths, "samples": work.group, "sample_tokens": work.tokens},
            "stock": {"step_seconds": self._seconds, "peak_bytes": self._peak},
        }

    def measure(self, row: Row) -> str | None:
        name, work = row["name"], self._work
        work.reset_peak()
        trainer = (ours := work.trial(_ROWS[name], max_steps=_TIMED_STEPS)).trainer
        admitted = [path for path in _ROWS[name] if getattr(trainer.fast_paths, path).enabled]
        if name not in admitted and (name != "all" or not admitted):
            row["reason"] = getattr(trainer.fast_paths, name, trainer.fast_paths.sampler).reason
            return None
        if name in ("sampler", "packed_loss"):
            self.marks[name] = mark_of(trainer.model, trainer.args, name)
        trainer.train()
        row.update(speed=self._seconds / min(ours.seconds[1:]), memory=work.peak_bytes() / self._peak)
        if fallen := next(filter(None, (getattr(trainer.fast_paths, path).reason for path in admitted)), None):
            return str(fallen)
        gradient, tokens = ours.gradient, ours.tokens
        del trainer, ours
        expected = self._stock_gradient(tokens)
        gap, allowed = _distance(gradient, expected), SAME_GRADIENT
        if not gap <= allowed:
            allowed += MARGIN * _distance(self._stock_gradient(tokens, is_disturbed=True), expected)
        row.update(gradient=gap if math.isfinite(gap) else None, gradient_allowed=allowed)
        return None if gap <= allowed else "its gradient is further from stock TRL's than rounding explains"

    def _stock_gradient(self, tokens: dict[str, Any], is_disturbed: bool = False) -> Tensor:
        self._work.reset_peak()
        stock = self._work.trial(None, lambda prompts, trainer: {**tokens, "logprobs": None}, max_steps=1)
        with other_rounding(stock.trainer.model, self._precision) if is_disturbed else contextlib.nullcontext():
            stock.trainer.train()
        return stock.gradient

    def repeat(self, row: Row) -> str | None:
        settings: dict[str, Any] = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
        settings["full_determinism"] = not self._work.on_cpu

        def weights(checkpoint: Path | None) -> Any:
            self._work.reset_peak()
            (trainer := self._work.trial(_ROWS[row["name"]], **settings).trainer).train(checkpoint)
            settings["output_dir"] = trainer.args.output_dir
            return trainer.outcome["weights_sha256"]

        unbroken, run = weights(None), Path(settings["output_dir"])
        row["resume"] = "exact" if weights(run / checkpoint_name(1)) == unbroken else "differs"
        self._work.reset_peak()
        result = verify(run, replay="all")
        row["replay"] = result["verdict"]
        if result["verdict"] != "pass":
            return str([*result["problems"], *result["undecided"]][0])
        return None if row["resume"] == "exact" else "a resumed run differs from an unbroken one"


def _distance(gradient: Tensor, expected: Tensor) -> float:
    return float((gradient - expected).norm() / expected.norm())
