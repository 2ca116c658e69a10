"""The trainers that `step.py` compares with: their settings, and what each needs in order to run on a CPU."""

import os
from typing import Any

PEERS = ("stock", "vllm", "continuous", "unsloth")
"""Stock TRL; TRL with vLLM; TRL with transformers' continuous batching; Unsloth's CPU back end."""

SETTINGS: dict[str, dict[str, Any]] = {
    "vllm": {"use_vllm": True, "vllm_max_model_length": 1024, "vllm_importance_sampling_correction": False},
    "continuous": {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"num_blocks": 256, "block_size": 32, "max_batch_tokens": 512},
    },
}

ENVIRONMENT = {
    "vllm": {
        **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "VLLM_CPU_CI_ENV", "VLLM_CPU_KVCACHE_SPACE"), "1"),
        **dict.fromkeys(("VLLM_HOST_IP", "MASTER_ADDR"), "127.0.0.1"),
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "TORCHDYNAMO_DISABLE": "1",
        "HF_HUB_OFFLINE": "1",
    },
    "unsloth": {"UNSLOTH_DISABLE_STATISTICS": "1", "UNSLOTH_AUTO_INSTALL": "0", "HF_HUB_OFFLINE": "1"},
}


def launcher(peer: str) -> list[str]:
    """vLLM and Unsloth would call out, so they get a network that has loopback alone."""
    if peer not in ENVIRONMENT:
        return []
    as_root = ["--map-root-user"] if os.getuid() else []
    return ["unshare", "--net", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def prepare_vllm() -> None:
    """Have vLLM's CPU build compute in float32, as the others do, and keep weights that can be replaced."""
    import torch
    from vllm import _custom_ops
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers import utils

    def in_float32(self: Any, make: Any = EngineArgs.__post_init__) -> None:
        self.dtype = "float32"
        make(self)

    if not torch.accelerator.is_available():
        _custom_ops._supports_onednn, utils.check_cpu_sgl_kernel = False, lambda *_: False
        EngineArgs.__post_init__ = in_float32


def unsloth_model(name: str, rank: int, scratch: str) -> Any:
    os.environ["UNSLOTH_COMPILE_LOCATION"] = f"{scratch}/compiled"
    import torch
    from unsloth import FastLanguageModel

    plain = {"use_gradient_checkpointing": False}
    model, _ = FastLanguageModel.from_pretrained(name, dtype=torch.float32, load_in_4bit=False, **plain)
    return FastLanguageModel.get_peft_model(model, r=rank, lora_alpha=8, **plain)
