"""The keywords that a grader is called with. Training, audits and regrading all build them here, as TRL does."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from vouchrl.core.episode import Message, Prompt
from vouchrl.grading.scores import LOG_HOOKS

TRL_KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", *LOG_HOOKS)

REFERENCES = "vouchrl_references"
"""The keyword that carries the answer column to graders of one reply and one reference. No grader is given it."""

_HIDDEN_COLUMNS = ("prompt", "completion", "completion_ids")


def trainer_state(**known: Any) -> SimpleNamespace:
    """The fields of transformers' `TrainerState` as plain data, so that a grader's process need not import it.

    Fields that are not `known` are those of a run of 100 steps that is about to take its first.
    """
    fields: dict[str, Any] = {
        "epoch": 0.0, "global_step": 0, "max_steps": 100, "num_train_epochs": 1, "train_batch_size": 8,
        "logging_steps": 10, "eval_steps": 500, "save_steps": 500, "num_input_tokens_seen": 0, "total_flos": 0.0,
        "log_history": [], "best_metric": None, "best_global_step": None, "best_model_checkpoint": None,
        "is_local_process_zero": True, "is_world_process_zero": True, "is_hyper_param_search": False,
        "trial_name": None, "trial_params": None, "stateful_callbacks": {},
    }  # fmt: skip
    return SimpleNamespace(**fields | known)


def grader_keywords(
    rows: Sequence[Mapping[str, Any]],
    prompts: Sequence[Prompt],
    completions: Sequence[str | list[Message]],
    completion_ids: Sequence[list[int]],
    state: SimpleNamespace,
) -> dict[str, Any]:
    """The keywords for one batch. Each completion has its row of the data, and every column becomes a list."""
    return {
        **{name: [row.get(name) for row in rows] for name in rows[0] if name not in _HIDDEN_COLUMNS},
        "trainer_state": state,
        "prompts": list(prompts),
        "completions": list(completions),
        "completion_ids": list(completion_ids),
    }


def as_completion(prompt: Prompt, messages: list[Message]) -> str | list[Message]:
    """Return a completion as graders receive it: as text if the prompt is text, and otherwise as messages."""
    return str(messages[0]["content"]) if isinstance(prompt, str) else messages
