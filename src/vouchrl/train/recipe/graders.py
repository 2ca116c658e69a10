"""Opening a recipe's grader: a function in a process of its own, or a reward model."""

import functools
import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from transformers import AutoModelForSequenceClassification

from vouchrl.core.episode import Score
from vouchrl.core.errors import InputError
from vouchrl.grading.opening import GRADER_SECONDS, open_function
from vouchrl.grading.printed import Printed
from vouchrl.grading.process import Grader
from vouchrl.grading.scores import guarded
from vouchrl.train.recipe.pretrained import find_model
from vouchrl.train.recipe.schema import Env

log = logging.getLogger(__name__)


class RewardModel:
    """A sequence classifier as a grader, read as TRL reads it. Its weights load at the first call."""

    def __init__(self, name: str, folder: Path) -> None:
        try:
            self._found = find_model(name, folder)
        except InputError as error:
            raise InputError(f"env.reward is FILE.py:NAME, MODULE:NAME or a reward model, but {error}") from error
        self.source, self.name = self._found.source, Path(name).name
        self.keywords: list[str] = []
        self.required: list[str] = []
        self.reference: str | None = None

    def __call__(self, **keywords: Any) -> list[Score]:
        return guarded(self.name, self._score)(**keywords)

    @functools.cached_property
    def _model(self) -> Any:
        tokenizer = self._found.tokenizer
        if tokenizer.pad_token_id is None:
            tokenizer.pad_token = tokenizer.eos_token
        model = AutoModelForSequenceClassification.from_pretrained(self.source, num_labels=1)
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id  # it scores the last token before these
        return model.to(PartialState().device).eval()

    def _score(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        model, tokenizer = self._model, self._found.tokenizer
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        if not isinstance(texts[0], str):
            texts = tokenizer.apply_chat_template(texts, tokenize=False)
        inputs = tokenizer(texts, return_tensors="pt", padding=True, padding_side="right", add_special_tokens=False)
        with torch.inference_mode():
            return list(model(**inputs.to(model.device)).logits[:, 0].tolist())


def open_grader(spec: str, folder: Path, stack: ExitStack, retries: int = 0, **options: Any) -> Grader:
    """`options` are those of `open_function`."""
    if ":" not in spec and not spec.endswith(".py"):
        return RewardModel(spec, folder)
    return stack.enter_context(closing(open_function(spec, folder, retries=retries, **options)))


class RecipeGraders:
    """Opens a recipe's graders, which end with `stack`. In a run, what they print is kept for its log."""

    def __init__(self, env: Env, folder: Path, stack: ExitStack, is_run: bool) -> None:
        self._folder, self._stack, self._rewards = folder, stack, env.rewards
        self._printed = stack.enter_context(closing(Printed())) if is_run else None
        self._options = env.model_dump(include={"retries", "workers", "ray"})
        self._options |= {"timeout": env.timeout or GRADER_SECONDS, "output": self._printed and self._printed.file}

    def open(self, spec: str, **changes: Any) -> Grader:
        """It reserves no CPU on Ray unless `cpus` says so."""
        return open_grader(spec, self._folder, self._stack, **self._options | {"cpus": 0} | changes)

    def open_rewards(self) -> list[Grader]:
        """The graders of `env.reward`. They take turns, and so share one CPU on Ray."""
        return [self.open(spec, cpus=1 / len(self._rewards)) for spec in self._rewards]

    def copies(self, rewards: Sequence[Grader], workers: int) -> list[Grader]:
        """`rewards` in further processes, since a call may change a grader's state. A reward model has none."""
        return [
            own if isinstance(own, RewardModel) else self.open(spec, workers=workers, retries=0)
            for own, spec in zip(rewards, self._rewards, strict=True)
        ]

    def move_prints(self, file: Path) -> None:
        if self._printed is not None and self._printed.move_to(file):
            log.info("what the graders print goes to %s", file)
