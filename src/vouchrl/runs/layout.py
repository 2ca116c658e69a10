"""The names within a run's folder."""

import re
from pathlib import Path

PLAN = "plan.json"
LOG = "log.jsonl"
LEDGER = "ledger"
STEPS = f"{LEDGER}/steps.jsonl"
EPISODES = f"{LEDGER}/episodes.jsonl"
INPUTS = "inputs"
PROBES = "probes"
START = "start"
SEAL = "seal.json"
SEALS = "seals"
"""A copy of each checkpoint's seal, which keeps the chain whole when the checkpoint is pruned."""
STAGING = ".staging"
SET_ASIDE = "set-aside"

PLAN_FORMAT = 1


def checkpoint_name(step: int) -> str:
    return f"checkpoint-{step}"


def episodes_file(rank: int) -> str:
    return f"{LEDGER}/episodes-{rank}.jsonl" if rank else EPISODES


def probe_folders(run: Path) -> list[Path]:
    return [run / PROBES / str(number) for number in _numbers(run / PROBES, "([1-9][0-9]*)")]


def kept_seal(run: Path, step: int) -> Path:
    return run / SEALS / f"{step}.json"


def checkpoint_steps(run: Path) -> list[int]:
    return _numbers(run, r"checkpoint-([1-9][0-9]*)")


def sealed_steps(run: Path) -> list[int]:
    return _numbers(run / SEALS, r"([1-9][0-9]*)\.json")


def _numbers(folder: Path, pattern: str) -> list[int]:
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(pattern, name)))
