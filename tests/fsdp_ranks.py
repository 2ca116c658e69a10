"""Runs on two ranks whose checkpoints are FSDP2's own, written by accelerate's functions.

accelerate turns FSDP on for accelerators alone. So the ranks train with DDP, and shard a copy of the model to save it.
"""

import copy
import sys
from types import SimpleNamespace

import sealed
import torch
from accelerate.utils import save_fsdp_model, save_fsdp_optimizer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullStateDictConfig, StateDictType, fully_shard

import vouchrl


class Sharding(vouchrl.GRPOTrainer):
    def save_model(self, *_, **__):
        """As in transformers, where FSDP's state is sharded."""

    def _save_optimizer_and_scheduler(self, folder):
        model = fully_shard(copy.deepcopy(self.model), mesh=init_device_mesh("cpu", (2,)))
        options = {"state_dict_config": FullStateDictConfig(), "optim_state_dict_config": None}
        plugin = SimpleNamespace(fsdp_version=2, state_dict_type=self.state_dict_type, **options)
        save_fsdp_model(plugin, self.accelerator, model, folder, adapter_only=True)
        optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
        save_fsdp_optimizer(plugin, self.accelerator, optimizer, model, folder)


for name in ("whole", "tied", "adapter", "full-state", "full-state-adapter"):
    settings = {"adapter": {} if "adapter" in name else None, "max_steps": 2, "per_device_train_batch_size": 4}
    trainer = sealed.trainer(name, model=sys.argv[1 + (name == "tied")], kind=Sharding, fsdp=True, **settings)
    trainer.state_dict_type = StateDictType["FULL_STATE_DICT" if "full" in name else "SHARDED_STATE_DICT"]
    trainer.train()
    if trainer.accelerator.is_main_process:
        torch.save(trainer.model.eval()(torch.arange(5, 25)[None]).logits.detach(), f"{name}.pt")
