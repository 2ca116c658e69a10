"""The names within a run's folder."""

import re
from pathlib import Path

PLAN = "plan.json"
LOG = "log.jsonl"
LEDGER = "ledger"
STEPS = f"{LEDGER}/steps.jsonl"
EPISODES = f"{LEDGER}/episodes.jsonl"
INPUTS = "inputs"
DATA_COPY = "train.jsonl"
HELD_OUT_COPY = "held-out.jsonl"
"""The training data and a recipe's held-out data, within `INPUTS`."""
PROBES = "probes"
START = "start"
ADOPTED = "adopted"
"""A copy of the checkpoint that the run began from, if any: stock TRL's, or that of the run's parent."""
SEAL = "seal.json"
CARD = "README.md"
"""The model card that TRL and PEFT write at each save. No loader reads it."""
TRAINER_STATE = "trainer_state.json"
SEALS = "seals"
"""A copy of each checkpoint's seal, which keeps the chain whole when the checkpoint is pruned."""
STAGING = ".staging"
SET_ASIDE = "set-aside"

PLAN_FORMAT = 7

_OF_A_CHECKPOINT = (SEAL, TRAINER_STATE, "config.json", ".bin", ".safetensors")


def checkpoint_name(step: int) -> str:
    return f"checkpoint-{step}"


def grpo_state_name(rank: int | str) -> str:
    return f"grpo_state_{rank}.pt"


def episodes_file(rank: int) -> str:
    return f"{LEDGER}/episodes-{rank}.jsonl" if rank else EPISODES


def graders_log(rank: int) -> str:
    return f"graders-{rank}.log" if rank else "graders.log"


def held_out_file(score: str) -> str:
    return f"{LEDGER}/held-out-{score}.jsonl"


def probe_folders(run: Path) -> list[Path]:
    return [run / PROBES / str(number) for number in _numbers(run / PROBES, "([1-9][0-9]*)")]


def kept_seal(run: Path, step: int) -> Path:
    return run / SEALS / f"{step}.json"


def folder_steps(run: Path) -> list[int]:
    """The steps that have a folder named as a checkpoint is."""
    return _numbers(run, r"checkpoint-([1-9][0-9]*)")


def checkpoint_steps(run: Path) -> list[int]:
    """The steps that have a checkpoint. A folder with nothing to load, such as a callback's samples, is not one."""

    def is_checkpoint(step: int) -> bool:
        names = (path.name for path in (run / checkpoint_name(step)).glob("*"))
        return kept_seal(run, step).exists() or any(name.endswith(_OF_A_CHECKPOINT) for name in names)

    return list(filter(is_checkpoint, folder_steps(run)))


def sealed_steps(run: Path) -> list[int]:
    return _numbers(run / SEALS, r"([1-9][0-9]*)\.json")


def _numbers(folder: Path, pattern: str) -> list[int]:
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(pattern, name)))


def is_evidence(run: Path, name: str) -> bool:
    """Whether `name`, a path within the run, is or lies in one of the parts that `verify` reads."""
    top, _, rest = name.partition("/")
    if top in map(checkpoint_name, sealed_steps(run)):
        return not rest
    return top in (PLAN, LOG, LEDGER, INPUTS, START, ADOPTED, SEALS)
