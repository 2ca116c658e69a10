"""A model of a real shape with random weights and a made-up tokenizer, for a machine that can download neither."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, set_seed

from vouchrl.core.errors import InputError, one_line

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "tiny": ("llama", 512, (64, 96, 2, 4, 2)),
    "135m": ("llama", 49152, (576, 1536, 30, 9, 3)),  # SmolLM2-135M
    "0.5b": ("qwen2", 151936, (896, 4864, 24, 14, 2)),  # Qwen2.5-0.5B
    "1.5b": ("qwen2", 151936, (1536, 8960, 28, 12, 2)),  # Qwen2.5-1.5B
}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def _config(name: str) -> Any:
    if name in SHAPES:
        family, vocabulary, sizes = SHAPES[name]
        settings = {"vocab_size": vocabulary, "tie_word_embeddings": True, "max_position_embeddings": 32768}
        return AutoConfig.for_model(family, **dict(zip(_SIZES, sizes, strict=True)), **settings)
    try:
        return AutoConfig.from_pretrained(name, local_files_only=True, trust_remote_code=False).get_text_config()
    except (OSError, ValueError) as error:
        known = f"one of {', '.join(SHAPES)}, or a model whose config.json is in a folder or the Hub's cache"
        raise InputError(f"--model {one_line(name, 80)!r} is not {known}") from error


def save_random_model(name: str, folder: Path, dtype: torch.dtype, words: Sequence[str] = ()) -> list[str]:
    """Returns the words that are one token each, which begin with `words`."""
    config = _config(name)
    config.pad_token_id, config.eos_token_id, config.bos_token_id = 0, 1, None
    vars(config).pop("quantization_config", None)
    set_seed(0)
    with torch.device(torch.accelerator.current_accelerator(check_available=True) or "cpu"):
        try:
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        except ValueError as error:
            raise InputError(f"model {name!r} is a {config.model_type}, which does not generate text") from error
    model.save_pretrained(folder)
    special = ["<pad>", "<end>", "<unknown>", "user", "assistant"]
    words = [*words, *(f"w{number}" for number in range(len(special) + len(words), config.vocab_size))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(special + words)}, "<unknown>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    options = {"pad_token": "<pad>", "eos_token": "<end>", "padding_side": "left", "chat_template": _TEMPLATE}
    PreTrainedTokenizerFast(tokenizer_object=core, **options).save_pretrained(folder)
    return words
