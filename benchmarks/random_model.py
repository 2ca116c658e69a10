"""Save a model of a real shape with random weights, for `--model` on a machine that cannot download one."""

import argparse

import torch
from arms import MODEL
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SHAPES = {
    "135m": {},
    # Qwen2.5-1.5B's sizes
    "1.5b": {
        "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12,
        "num_key_value_heads": 2, "head_dim": 128, "vocab_size": 151936, "initializer_range": 0.02,
    },
}  # fmt: skip

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out")
    parser.add_argument("--like", default=MODEL, help="gives the tokenizer and the other settings, and no weights")
    options = parser.parse_args()
    torch.manual_seed(0)
    with torch.device(torch.accelerator.current_accelerator(check_available=True) or "cpu"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.like, **SHAPES[options.shape]))
    model.save_pretrained(options.out)
    AutoTokenizer.from_pretrained(options.like).save_pretrained(options.out)
