"""A trainer's fast paths: what its settings allow, what its model is admitted to, and what its device gets right."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vouchrl.train import ranks
from vouchrl.train.fast import attention
from vouchrl.train.fast.admission import Admission, Comparable, first_agreeing
from vouchrl.train.fast.agreement import Rows, SamplerKind, packed_gradient_gap, packing_gap
from vouchrl.train.fast.frozen import drop_packs
from vouchrl.train.fast.paths import FastPaths
from vouchrl.train.fast.qualified import device_name, is_qualified
from vouchrl.train.fast.reuse import PromptStore
from vouchrl.train.loss.batch import Batch, tokens_of
from vouchrl.train.models import is_sharded
from vouchrl.train.samplers.prefix import PrefixSampler
from vouchrl.train.samplers.protocol import Request
from vouchrl.train.trl.internals import generate_is_replaced, is_checkpointing

_CHECKED_ROWS, _CHECKED_TOKENS = 3, 12
_MOST_FOR_GRADIENT = 512  # tokens on each side of the prompt's end, since this pass keeps every layer's activations

log = logging.getLogger(__name__)


class PathChoice:
    """Makes each check of a trainer's model once.

    Attributes:
        off: the reason for each path that the user has turned off.
        declined: the same for those that an earlier launch, or a check on this device, has left to TRL.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._admission = trainer, Admission(trainer.model, trainer.loss_temperature)
        self.off: Mapping[str, str] = {}
        self.declined: dict[str, str] = {}
        self._sampler: SamplerKind | str | None = None
        self._checked: set[str] = set()
        self._notice: str | None = None
        self.prompts = PromptStore()

    def choose(self) -> FastPaths:
        """This runs before each batch, since a callback may change the generation settings or wrap `generate`."""
        trainer, model = self._trainer, self._trainer.model
        off = {"sampler": "the model's `generate` is wrapped or replaced"} if generate_is_replaced(model) else {}
        settings = (model.config, trainer.args, getattr(model, "active_peft_config", None))
        with trainer.accelerator.autocast():
            paths = FastPaths.of(*settings, trainer.merged_generation_config(), {**off, **self.off}, self._why_not)
        if paths.packed_loss.enabled and trainer.ref_model is not None:
            attention.install(trainer.ref_model)
        if (notice := paths.notice()) and notice != self._notice and ranks.rank() == 0:
            log.warning(notice)
        self._notice = notice
        return paths

    def _why_not(self, path: str) -> str | None:
        if path in self.declined:
            return self.declined[path]
        if path == "sampler":
            self._sampler = self._sampler or self._admission.sampler
            return self._sampler if isinstance(self._sampler, str) else None
        return self._admission.why_no_packing if path == "packed_loss" else self._admission.why_no_skipping

    def keeping_prompts(self) -> contextlib.AbstractContextManager[None]:
        """For sampling a batch. Its prompts' products are kept if the loss's first pass can use them."""
        trainer = self._trainer
        self.prompts.clear()
        can_use = trainer.fast_paths.packed_loss.enabled and not is_checkpointing(trainer.model)
        return self.prompts.in_use() if can_use and trainer.model.training else contextlib.nullcontext()

    def free_memory(self) -> None:
        """Once training is over, a script may cast or move its model, and our copies should not outlive that."""
        self.prompts.clear()
        for model in filter(None, [self._trainer.model, self._trainer.ref_model]):
            drop_packs(model)

    def keep_to(self, planned: Mapping[str, Any]) -> None:
        """Leave to TRL the work that a plan leaves to it."""
        self.declined |= {name: path["reason"] for name, path in planned.items() if not path["on"]}

    @property
    def sampler(self) -> SamplerKind:
        assert callable(self._sampler)
        return self._sampler

    @property
    def has_tree_sampler(self) -> bool:
        return self._sampler is PrefixSampler

    @property
    def comparable(self) -> Comparable:
        if is_sharded(self._trainer.args):  # no pass can be made outside the loop
            return "all"
        with self._trainer.accelerator.autocast():
            return self._admission.comparable

    def is_due(self, path: str) -> bool:
        """Whether `path` is on, and has yet to be checked on this device."""
        trainer = self._trainer
        if path not in self._checked and is_qualified(trainer.model, trainer.args, path):
            self._checked.add(path)
        return path not in self._checked and getattr(trainer.fast_paths, path).enabled

    def qualify_sampler(self, requests: Sequence[Request]) -> None:
        """Sample the start of a few requests, and go down a tier or to TRL if the plain path disagrees."""
        if not self.is_due("sampler"):
            return
        few = [*requests[: _CHECKED_ROWS - 1], requests[-1]]
        few = [Request(r.context, row, max(min(r.limit, _CHECKED_TOKENS >> row), 1)) for row, r in enumerate(few)]
        tried, self._sampler = self.sampler, self._on_device(first_agreeing, self.sampler, few)
        if isinstance(self._sampler, str):
            self._fall_back("sampler", self._sampler)
        elif self._sampler is not tried:
            log.warning("on %s the first batch disagreed with the plain path, so a lower tier samples", self._device)
            self._trainer.run_session.note("fast_path", name="sampler", reason="a lower tier samples on this device")
        self._checked.add("sampler")

    def qualify_loss(self, batch: Batch) -> None:
        """Hold the packed loss to TRL's on the first rows of `batch`. All ranks call it, and fall back together."""
        if "packed_loss" in self._checked or not self._trainer.fast_paths.packed_loss.enabled:
            return
        reason = None
        if self.is_due("packed_loss") and "pixel_values" not in batch:
            rows = Rows(*tokens_of(batch), batch["completion_mask"].bool())
            rows = rows.select(slice(min(_CHECKED_ROWS, self._trainer.args.per_device_train_batch_size)))
            if rows.wanted.any():
                reason = self._on_device(packing_gap, rows) or self._on_device(packed_gradient_gap, _shortened(rows))
        self._checked.add("packed_loss")
        if reason := next(filter(None, ranks.all_gather(reason)), None):
            self._fall_back("packed_loss", reason)

    def _on_device(self, check: Callable[..., Any], *args: Any) -> Any:
        with self._trainer.accelerator.autocast():
            return check(self._trainer.model, *args)

    @property
    def _device(self) -> str:
        return device_name(self._trainer.args.device)

    def _fall_back(self, path: str, reason: str) -> None:
        self.declined[path] = f"it failed its check on the first batch on {self._device}: {reason}"
        self._trainer.run_session.note("fast_path", name=path, reason=self.declined[path])
        self._trainer.fast_paths = self.choose()


def _shortened(rows: Rows) -> Rows:
    """Two rows, around the end of their prompt."""
    prompt = rows.ids.shape[1] - rows.wanted.shape[1]
    columns = slice(max(prompt - _MOST_FOR_GRADIENT, 0), prompt + _MOST_FOR_GRADIENT)
    return Rows(rows.ids[:2, columns], rows.mask[:2, columns], rows.wanted[:2, :_MOST_FOR_GRADIENT])
