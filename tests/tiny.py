"""Tiny random models and a byte-level tokenizer, made on the spot."""

import functools
import os
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PAD, START, END = 0, 1, 2
VOCABULARY = 259

_ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "cohere": {"logit_scale": 0.3},
    "cohere2": {"logit_scale": 0.3, **_ALTERNATING},
    "gemma": {},
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.0, "query_pre_attn_scalar": 4}
    | _ALTERNATING,
    "gemma3_text": {"query_pre_attn_scalar": 4, **_ALTERNATING},
    "glm4": {},
    "gpt_neox": {},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.6, "residual_multiplier": 0.7},
    "llama": {},
    "ministral": _ALTERNATING,
    "mistral": {"sliding_window": 5},
    "mixtral": {"sliding_window": 5, "num_local_experts": 3, "router_aux_loss_coef": 0.0},
    "olmo2": {},
    "olmo3": _ALTERNATING,
    "phi": {},
    "phi3": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, **_ALTERNATING},
    "qwen3": {"use_sliding_window": True, **_ALTERNATING},
    "qwen3_moe": {
        "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.0,
        "use_sliding_window": True, "sliding_window": 5,
    },
    "smollm3": {"use_sliding_window": True, "no_rope_layers": [0, 1], **_ALTERNATING},
    "starcoder2": {"sliding_window": 5},
}  # fmt: skip

_SCRATCH = tempfile.TemporaryDirectory(prefix="vouchrl-tiny-")


def tokenizer(template=CHATML):
    names = ["<|pad|>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(names[:3])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<|im_start|>",
        pad_token="<|pad|>",
        eos_token="<|im_end|>",
        padding_side="left",
        chat_template=template,
    )


@functools.cache
def folder(family="llama", released=False, **changes):
    """A saved model with its tokenizer. Its weights are large enough for a wrong mask or position to show.

    A `released` model is in float32 too, but its weights fit in bfloat16, as those of most real models do.
    """
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 2048}
    if family != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": START, "eos_token_id": END}
    config = AutoConfig.for_model(family, **{**sizes, **tokens, **FAMILIES.get(family, {}), **changes})
    config.initializer_range = 0.2
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
    path = Path(tempfile.mkdtemp(dir=_SCRATCH.name)) / family
    for weight in model.parameters() if released else ():
        weight.data = weight.data.bfloat16().float()
    model.save_pretrained(path)
    tokenizer().save_pretrained(path)
    return os.fspath(path)
