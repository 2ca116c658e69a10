"""The state that TRL leaves out of a checkpoint, without which a resumed run would go another way."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch

from vouchrl.core.curriculum import Curriculum
from vouchrl.core.episode import Episode
from vouchrl.core.errors import require_format
from vouchrl.evidence.canonical import plain
from vouchrl.runs.layout import grpo_state_name
from vouchrl.train import ranks
from vouchrl.train.loss.batch import Batch
from vouchrl.train.loss.checks import Checks
from vouchrl.train.models import local_shard

_STATE_FORMAT = 3
_REFERENCE = "reference.pt"


@dataclass
class SavedState:
    """The trainer state that one rank adds to a checkpoint."""

    micro_step: int
    epoch_start: tuple[int, int]
    """The current epoch, and its first micro-step."""
    buffered: list[Batch]
    """The micro-batches of a generation batch that has not been trained on to its end."""
    evaluation_batches: int
    checks: Checks
    curriculum: Curriculum | None
    sampling: dict[str, Any] = field(default_factory=dict)
    """The generation settings that have changed since the run began. Version 1 has none."""

    def save(self, checkpoint: Path, reference: Any, is_sharded: bool) -> None:
        """`reference` is the reference model, if training changes it."""

        def stored(batch: Batch) -> dict[str, Any]:
            episodes = [{**vars(episode), "prompt": plain(episode.prompt), "messages": plain(episode.messages),
                         "columns": None} for episode in batch["episodes"]]  # fmt: skip
            return {**batch, "episodes": json.dumps(episodes)}

        state = vars(self) | {"format": _STATE_FORMAT, "buffered": list(map(stored, self.buffered))}
        state |= {"checks": asdict(self.checks), "curriculum": self.curriculum and asdict(self.curriculum)}
        checkpoint.mkdir(parents=True, exist_ok=True)
        if reference is not None and is_sharded:
            state["reference"] = [local_shard(weight).detach().cpu() for weight in reference.parameters()]
        elif reference is not None and ranks.rank() == 0:
            torch.save(reference.state_dict(), checkpoint / _REFERENCE)
        torch.save(state, checkpoint / grpo_state_name(ranks.rank()))

    @classmethod
    def load(cls, checkpoint: Path, reference: Any, device: torch.device) -> Self:
        """Also loads the weights of `reference`, unless that is None."""
        file = checkpoint / grpo_state_name(ranks.rank())
        place = "cpu" if device.type == "cpu" else device  # torch cannot restore to "cpu:0"
        state = torch.load(file, map_location=place, weights_only=True)
        require_format(file, state.pop("format"), _STATE_FORMAT)
        for batch in state["buffered"]:
            batch["episodes"] = [Episode(**fields) for fields in json.loads(batch["episodes"])]
        if shards := state.pop("reference", None):
            with torch.no_grad():
                for weight, saved in zip(reference.parameters(), shards, strict=True):
                    local_shard(weight).copy_(saved)
        elif reference is not None:
            load_reference(reference, checkpoint)
        curriculum = state["curriculum"] and Curriculum(**state["curriculum"])
        return cls(**state | {"checks": Checks(**state["checks"]), "curriculum": curriculum})


def has_reference(checkpoint: Path) -> bool:
    return (checkpoint / _REFERENCE).is_file()


def load_reference(reference: Any, checkpoint: Path) -> None:
    reference.load_state_dict(torch.load(checkpoint / _REFERENCE, map_location="cpu", weights_only=True))
