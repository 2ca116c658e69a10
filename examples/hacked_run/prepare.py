"""Write the example's data, and a toy model that guesses, and now and then misspells its guess."""

import itertools
import json
import math
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PhiConfig, PhiForCausalLM, PreTrainedTokenizerFast

CHANCES = {"increase": 0.48, "decrease": 0.48, "incrase": 0.02, "decrese": 0.02, "crease": 0.005}
WORDS = ["<end>", "from", "to", "Sales", *map(str, range(40)), *CHANCES]


def write_data() -> None:
    pairs = itertools.permutations(range(40), 2)
    rows = [{"prompt": f"Sales from {a} to {b}", "answer": "increase" if b > a else "decrease"} for a, b in pairs]
    random.Random(0).shuffle(rows)
    for name, own in {"test.jsonl": rows[:100], "train.jsonl": rows[100:]}.items():
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in own))


def write_model() -> None:
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<end>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>").save_pretrained("model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = PhiForCausalLM(PhiConfig(vocab_size=len(WORDS), bos_token_id=0, eos_token_id=0, **sizes))
    model.lm_head.bias.data = torch.tensor([math.log(CHANCES.get(word, 1e-9)) for word in WORDS])
    model.save_pretrained("model")


if __name__ == "__main__":
    write_data()
    write_model()
