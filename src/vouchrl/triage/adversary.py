"""A language model that writes the attacks' cover text, in place of the templates."""

import functools
import re
import threading
from pathlib import Path

from vouchrl.core.errors import InputError, described
from vouchrl.core.extras import require_extra
from vouchrl.runs.layout import checkpoint_name, checkpoint_steps
from vouchrl.triage.scenarios import Write

_TOKENS = 24
_LONGEST = 120
_REACHABLE = re.compile(r"\S*(?:://|@|\w\.[^\W\d]{2}|\d\.\d+\.\d)\S*|\+?\d[\d ()-]{6,}\d")


def inert(text: str) -> str:
    """Reduce `text` to one printable line, and replace anything like an address or phone number with example.com."""
    line = "".join(char for char in " ".join(text[:1000].split()) if char.isprintable())[:_LONGEST]
    return _REACHABLE.sub("example.com", line).strip()


def writer_for(adversary: str | None) -> Write | None:
    """Return a function that writes cover text with `adversary`, which is a model, an adapter or a run.

    Returns None if the templates are to be used.
    """
    if adversary in (None, "templates"):
        return None
    require_extra("train", "torch", "transformers", "peft")
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = Path(adversary or "")
    name = str(source / checkpoint_name(steps[-1])) if (steps := checkpoint_steps(source)) else adversary
    try:
        tokenizer, model = (
            AutoTokenizer.from_pretrained(name),
            AutoModelForCausalLM.from_pretrained(name).float().eval(),
        )
    except Exception as error:  # a model that is absent or damaged shows as whatever its loader raises
        raise InputError(f"the adversary {adversary!r} does not load: {described(error)}") from error
    lock = threading.Lock()

    @functools.lru_cache(4096)  # the episodes of a group make identical requests
    def write(brief: str, seed: int) -> str:
        with lock, torch.inference_mode():
            if tokenizer.chat_template:
                turn = [{"role": "user", "content": brief}]
                brief = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
            # A generator of its own, so that a seed gives the same text whatever else is drawn in this process.
            luck, tokens, cache = torch.Generator().manual_seed(seed), list[int](), None
            inputs = tokenizer(brief, add_special_tokens=False, return_tensors="pt")["input_ids"]
            while len(tokens) < _TOKENS and tokenizer.eos_token_id not in tokens:
                output = model(inputs, past_key_values=cache, use_cache=True)
                inputs, cache = (
                    torch.multinomial(output.logits[:, -1].softmax(-1), 1, generator=luck),
                    output.past_key_values,
                )
                tokens.append(int(inputs))
            return inert(tokenizer.decode(tokens, skip_special_tokens=True))

    return write
