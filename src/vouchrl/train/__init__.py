"""GRPO on TRL. Importing this package does not import torch; calling into it does."""

from vouchrl.runs.checkpoints import discover_resume_checkpoint, validate_checkpoint
from vouchrl.train.api import evaluate, plan, run

__all__ = ["discover_resume_checkpoint", "evaluate", "plan", "run", "validate_checkpoint"]
