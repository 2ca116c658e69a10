"""A tiny random model for each causal language model type in transformers, shrunk from its default config."""

import functools
import os
import tempfile
from pathlib import Path

import tiny
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LAYERS = 4
MOST_PARAMETERS = 2_000_000

# Each size, and the fields that take it wherever a default config gives them a value above 1.
_FIELDS = {
    1: """n_group n_groups topk_group num_expert_group mamba_n_groups first_k_dense_replace num_dense_layers
        n_input_layers n_output_layers attn_layer_offset""",
    2: """num_key_value_heads num_kv_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k
        num_experts_per_token moe_topk zero_expert_num num_kv_shared_layers o_groups n_mamba_heads depth
        index_topk_blocks attn_layer_period n_layers_per_attn_res_block max_window_layers index_compression
        index_num_sink_tokens indexer_compress_ratio n_recurrent_layers loop_layer_index_start index_n_heads
        index_num_heads""",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers num_blocks
        num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        swa_num_attention_heads linear_num_heads linear_num_value_heads mamba_n_heads mamba_num_heads
        num_attention_heads_per_layer indexer_n_heads index_block_size rotary_dim
        num_experts num_local_experts n_routed_experts moe_num_experts loop_layer_index_end""",
    5: """sliding_window sliding_window_size window_size attention_chunk_size attention_window_size keep_window_size
        chunk_size mamba_chunk_size block_size index_topk floor_scale log_scaling_n_floor index_num_local_tokens
        local_attention_window_len""",
    8: """head_dim swa_head_dim global_head_dim kv_channels d_head d_kv dim_head v_head_dim qk_nope_head_dim
        qk_rope_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size
        state_size mamba_dt_rank time_step_rank adapter_rank laurel_rank hc_lowrank hidden_size_per_layer_input
        query_pre_attn_scalar indexer_budget rel_extent index_pool_size""",
    10: "local_attention",  # twice the window
    16: """moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size kv_lora_rank
        shared_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank o_lora_rank
        mamba_d_head mamba_head_dim index_head_dim indexer_head_dim qk_head_dim router_hidden_size block_multiple_of
        pronunciation_embed_dim shape_embed_dim attention_head_dim downsample_hidden_size""",
    32: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size output_embedding_size
        word_embed_proj_dim lru_width out_hidden_size ple_embed_dim dim_model_base hidden_size_global mlp_dim
        output_channels nemo_conv_channels ext_pw_out_channel depthwise_separable_out_channel mamba_headdim
        adapter_in_dim adapter_out_dim adapter_input_size""",
    48: """intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size d_ff dff
        mlp_only_intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner dim_ff""",
    64: "attention_hidden_size mamba_d_ssm",
    512: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length",
    tiny.VOCABULARY: """vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size
        encoder_hash_byte_group_vocab""",
}
_SIZES = {name: size for size, names in _FIELDS.items() for name in names.split()}

# Set wherever the field exists, whatever its default.
_SETTINGS = {
    "initializer_range": 0.2, "init_std": 0.2, "embed_init_std": 0.2, "embedding_initializer_range": 0.2,
    "pad_token_id": tiny.PAD, "bos_token_id": tiny.START, "eos_token_id": tiny.END, "forced_eos_token_id": None,
    "decoder_start_token_id": tiny.START, "is_decoder": True, "use_sliding_window": True, "logit_scale": 0.5,
}  # fmt: skip

# Fields that a default config leaves unset, or that name layers by their index.
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
_GEMMA4 = {"global_head_dim": 16, "num_kv_shared_layers": 2}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_OVERRIDES = {
    **{name: {"head_dim": 8} for name in ["hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"]},
    **{name: {"layer_types": None} for name in ["qwen2", "qwen2_moe", "qwen3", "smollm3"]},
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [1, 1, 2]}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "deepseek_v4": {"head_dim": 16, "compress_rates": {"compressed_sparse_attention": 2,
                                                      "heavily_compressed_attention": 5}},
    "dots1": _EXPERTS,
    "dots3_note_text": {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_q_lora_rank": 16,
                        "swa_kv_lora_rank": 16, "swa_qk_nope_head_dim": 24, "swa_head_dim": 32, "swa_v_head_dim": 8,
                        "head_dim": 32, "qk_nope_head_dim": 24},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hrm_text": {"num_hidden_layers": 1, "num_layers_per_stack": None},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"] * 2},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8,
                       "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 5},
    "rwkv": {"attention_hidden_size": 32},
    "xlm": {"causal": True},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"hybrid_layer_ids": [1, 3]},
}  # fmt: skip

_SCRATCH = tempfile.TemporaryDirectory(prefix="vouchrl-families-")


def _shrunk_value(name, value, layers):
    if isinstance(value, PreTrainedConfig):
        return _shrunk(value)
    if isinstance(value, list) and value and len(value) == layers:
        kinds = list(dict.fromkeys(value))
        return [_shrunk_value(name, kind, None) for kind in (kinds * LAYERS)[:LAYERS]]
    if type(value) is float and any(word in name for word in ("drop", "jitter")):  # two runs could not be compared
        return 0.0
    if type(value) is int and value > 1:
        return _SIZES.get(name, value)
    return value


def _shrunk(default):
    layers = getattr(default, "num_hidden_layers", None)
    fields = {name: value for name, value in vars(default).items() if not name.startswith(("_", "ignore_keys"))}
    fields = {name: _SETTINGS.get(name, _shrunk_value(name, value, layers)) for name, value in fields.items()}
    if "kv_lora_rank" in fields:  # latent attention has no grouped heads
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    if fields.get("use_sliding_window"):
        fields["sliding_window"] = _SIZES["sliding_window"]
    return type(default)(**fields | _OVERRIDES.get(default.model_type, {}))


@functools.cache
def folder(model_type):
    """A saved model with its tokenizer. Raises if the type has no default config, or one that does not shrink."""
    config = _shrunk(CONFIG_MAPPING[model_type]())
    with torch.random.fork_rng():
        with torch.device("meta"):
            count = AutoModelForCausalLM.from_config(config).num_parameters()
        if count > MOST_PARAMETERS:
            raise ValueError(f"{model_type} still has {count:,} parameters")
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        # A zero padding embedding would hide a wrong mask, and gives Gemma 3n a NaN gradient.
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None:
                module.weight.data[module.padding_idx].normal_(std=0.2)
        for weight in model.parameters():  # some families start their routers and gates at zero
            if weight.dim() > 1 and weight.is_floating_point() and not weight.any():
                weight.data.normal_(std=0.2)
    path = Path(tempfile.mkdtemp(dir=_SCRATCH.name)) / model_type
    model.save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return os.fspath(path)
