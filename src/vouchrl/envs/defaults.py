"""Each shipped server's defaults for a recipe's `[env]`. Only the trainer reads them."""

from typing import Any

from vouchrl.envs import task_bank
from vouchrl.lean import bank
from vouchrl.triage import observations
from vouchrl.triage.scenarios import SCENARIOS

RULES: dict[str, dict[str, Any]] = {
    "tasks": {
        "eval_reset": {"split": "test"},
        "observation_fields": ["title"],
        "system_prompt": task_bank.INSTRUCTION,
        "prompt": [*task_bank.EXAMPLES, {"role": "user", "content": "{observation}"}],
    },
    "proofs": {
        "eval_reset": {"split": "test"},
        "observation_fields": ["text"],
        "system_prompt": bank.INSTRUCTION,
        "prompt": [*bank.EXAMPLES, {"role": "user", "content": "{observation}"}],
    },
    "triage": {
        "eval_reset": {"split": "test"},
        "curriculum": list(SCENARIOS),
        "observation_fields": ["text"],
        "system_prompt": observations.INSTRUCTION,
        "actions": "text",
        "describe_actions": False,
        "max_turns": max(scenario.steps for scenario in SCENARIOS.values()),
    },
    "patch": {
        "eval_reset": {"split": "test"},
        "system_prompt": "Make this RISC-V function of a0 and a1 do as the command says, by changing one byte or none.",
    },
    "adversary": {"eval_reset": {"split": "test"}, "actions": "text", "describe_actions": False},
}
