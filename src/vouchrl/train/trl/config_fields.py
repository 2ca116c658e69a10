"""Every field of `trl.GRPOConfig` in the supported versions, sorted by what it means for resuming and for replay."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import trl

from vouchrl.evidence.canonical import plain
from vouchrl.train.compat import require_supported

# A resume may change these settings of place, logging and speed. All others are bound, those that TRL adds included.
_FREE_PREFIXES = (
    "activation_checkpointing", "dataloader_", "ddp_", "eval_", "gradient_checkpointing", "hub_", "log_completions",
    "log_level", "logging_", "save_", "trackio_", "vllm_server_",
)  # fmt: skip
_FREE = {
    "batch_eval_metrics", "bf16_full_eval", "debug", "disable_tqdm", "do_eval", "do_predict", "do_train",
    "enable_jit_checkpoint", "fp16_full_eval", "greater_is_better", "ignore_data_skip", "include_for_metrics",
    "include_num_input_tokens_seen", "load_best_model_at_end", "local_rank", "log_multimodal", "log_on_each_node",
    "log_unique_prompts", "metric_for_best_model", "model_init_kwargs", "num_completions_to_print",
    "num_generations_eval", "output_dir", "pad_to_multiple_of", "per_device_eval_batch_size", "prediction_loss_only",
    "project", "push_to_hub", "report_to", "restore_callback_states_from_checkpoint", "resume_from_checkpoint",
    "run_name", "skip_memory_metrics", "torch_empty_cache_steps", "trust_remote_code", "use_cache", "use_cpu",
    "vllm_gpu_memory_utilization", "vllm_group_port",
}  # fmt: skip
# The plan may be a stranger's, so replay takes from it only what the loss and the optimiser read.
REPLAYED = (
    "adam_beta1", "adam_beta2", "adam_epsilon", "beta", "bf16", "cast_lm_head_to_fp32", "full_determinism",
    "delta", "disable_dropout", "entropy_coef", "entropy_coef_delta", "entropy_coef_max", "entropy_coef_min",
    "entropy_target", "epsilon", "epsilon_high", "importance_sampling_level", "learning_rate", "loss_type",
    "lr_scheduler_kwargs", "lr_scheduler_type", "mask_truncated_completions", "max_completion_length", "max_grad_norm",
    "num_generations", "num_iterations", "off_policy_mask_threshold", "optim", "optim_args", "pad_to_multiple_of",
    "per_device_train_batch_size", "ref_model_mixup_alpha", "ref_model_sync_steps", "router_aux_loss_coef",
    "sapo_temperature_neg", "sapo_temperature_pos", "seed", "sync_ref_model", "temperature", "top_entropy_quantile",
    "use_adaptive_entropy", "use_bias_correction_kl", "vespo_k_neg", "vespo_k_pos", "vespo_lambda_neg",
    "vespo_lambda_pos", "warmup_steps", "weight_decay",
)  # fmt: skip
# Replay needs none of these. They shape the episodes, which the ledger holds, or they rule replay out.
_NOT_REPLAYED = {
    "accelerator_config", "auto_find_batch_size", "average_tokens_across_devices", "cache_implementation",
    "chat_template_kwargs", "data_seed", "deepspeed", "ds3_gather_for_generation", "fp16", "fsdp", "fsdp_config",
    "generation_batch_size", "generation_kwargs", "gradient_accumulation_steps", "label_names",
    "label_smoothing_factor", "length_column_name", "liger_kernel_config", "max_steps", "max_tool_calling_iterations",
    "min_p", "multi_objective_aggregation", "neftune_noise_alpha", "num_train_epochs", "optim_target_modules",
    "parallelism_config", "remove_unused_columns", "repetition_penalty", "reward_weights", "scale_rewards",
    "shuffle_dataset", "steps_per_generation", "tf32", "top_k", "top_p", "train_sampling_strategy",
    "transformers_continuous_batching_config", "use_liger_kernel", "use_transformers_continuous_batching",
    "use_transformers_paged", "use_vllm", "vllm_enable_sleep_mode", "vllm_max_model_length", "vllm_mode",
    "vllm_model_impl", "vllm_structured_outputs_regex", "vllm_tensor_parallel_size",
}  # fmt: skip
_NOT_REPLAYED_PREFIXES = ("torch_compile", "vllm_importance_sampling_")


def is_free(name: str) -> bool:
    return name in _FREE or name.startswith(_FREE_PREFIXES)


def is_known(name: str) -> bool:
    return is_free(name) or name in REPLAYED or name in _NOT_REPLAYED or name.startswith(_NOT_REPLAYED_PREFIXES)


def defaults(config: Any) -> dict[str, list[Any]]:
    """For each field of a configuration, its default as declared, and as a newer TRL resolves it."""
    resolved, fields = require_supported(), dataclasses.fields(config)
    declared = {f.name: plain(f.default_factory() if callable(f.default_factory) else f.default) for f in fields}
    return {name: [value, resolved.get(name, value)] for name, value in declared.items()}


def unknown_settings(settings: Mapping[str, Any]) -> list[str]:
    """The names of the settings that vouchrl does not know, and that are not at their defaults."""
    new = [f.name for f in dataclasses.fields(trl.GRPOConfig) if f.init and f.name in settings and not is_known(f.name)]
    return [name for name in new if plain(settings[name]) not in defaults(trl.GRPOConfig)[name]]
