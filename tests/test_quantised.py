"""QLoRA with real bitsandbytes, and other adapters in bfloat16."""

import json
from pathlib import Path

import pytest
import recipes
import sealed
import tiny
import torch
import trl
import twins
from peft import PeftModel, get_peft_model, prepare_model_for_kbit_training
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from vouchrl import GRPOTrainer
from vouchrl.runs.plans import read_plan
from vouchrl.train.export import export
from vouchrl.train.models import bare
from vouchrl.train.quantised import keep_layout
from vouchrl.train.rounding import narrowed_weights
from vouchrl.verify import verify

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
BLANK = {"init_lora_weights": True}


def folder(family="llama"):
    return tiny.folder(family, hidden_size=64, intermediate_size=128, head_dim=16)  # bitsandbytes' blocks have 64


def quantised(family="llama", dtype=torch.bfloat16, compute=torch.bfloat16):
    config = BitsAndBytesConfig(**NF4, bnb_4bit_compute_dtype=compute)
    return AutoModelForCausalLM.from_pretrained(folder(family), quantization_config=config, dtype=dtype)


def narrow_adapter():
    base = AutoModelForCausalLM.from_pretrained(folder(), dtype=torch.bfloat16)
    return get_peft_model(base, twins.lora(**BLANK), autocast_adapter_dtype=False)


WAYS = {
    "nf4": lambda: {"model": quantised(), "adapter": BLANK, "bf16": True},
    "nf4-with-biases-and-kl": lambda: {
        "model": quantised("starcoder2", torch.float32), "adapter": BLANK, "bf16": True, "beta": 0.1,
    },
    "nf4-in-float32": lambda: {"model": quantised(dtype=torch.float32, compute=torch.float32), "adapter": BLANK},
    "nf4-prepared-by-peft": lambda: {
        "model": get_peft_model(prepare_model_for_kbit_training(quantised(), False), twins.lora(**BLANK)),
        "bf16": True, "beta": 0.1,
    },
    "bf16-adapter": lambda: {"model": narrow_adapter(), "bf16": True},
    "bf16-adapter-and-kl": lambda: {"model": narrow_adapter(), "beta": 0.1},
}  # fmt: skip


def train(way, out, **how):
    torch.manual_seed(0)
    return sealed.train(out, how=how, max_steps=4, save_steps=2, learning_rate=1e-2, **WAYS[way]())


@pytest.mark.parametrize("way", WAYS)
def test_it_resumes_bit_for_bit_replays_and_exports(way):
    trainer = train(way, "unbroken")
    assert trainer.fast_paths.sampler.enabled and trainer.fast_paths.packed_loss.enabled
    train(way, "run", stop_after_step=1)
    train(way, "run")
    assert sealed.outcome("run") == sealed.outcome("unbroken")
    result = verify("run", full=True)
    assert result["verdict"] == "pass", "; ".join(result["problems"] + result["undecided"])
    assert result["unseen"]["weights"] == 0 or twins.ON_GPU

    export(Path("run"), Path("adapter"))
    export(Path("run"), Path("whole"), merge=True)
    assert verify("adapter")["verdict"] == verify("whole")["verdict"] == "pass"
    assert "quantization_config" not in json.loads(Path("whole/config.json").read_text())
    tokens = torch.arange(5, 40)[None].to(trainer.model.device)
    with torch.no_grad():
        trained = trainer.model.eval()(tokens).logits.float()
        with trainer.model.disable_adapter():
            learned = twins.distance(trainer.model(tokens).logits.float(), trained)
        whole = AutoModelForCausalLM.from_pretrained("whole").to(tokens.device)
        assert twins.distance(whole(tokens).logits.float(), trained) < learned / 5


def test_a_recipe_on_4_bit_weights():
    recipe = recipes.write(model=folder())
    settings = {"grpo.model_init_kwargs": {"quantization_config": NF4, "dtype": "bfloat16"}, "grpo.bf16": True}
    recipes.run(recipe, out="unbroken", set=settings)
    recipes.run(recipe, out="run", set=settings, stop_after_step=1)
    recipes.run(recipe, out="run", set=settings)
    assert sealed.outcome("run") == sealed.outcome("unbroken")
    assert read_plan(Path("run"))["model"]["quantisation"]["bnb_4bit_quant_type"] == "nf4"
    result = verify("run", full=True)
    assert (result["verdict"], sealed.statuses(result)["held_out_scores"]) == ("pass", "holds"), result["claims"]
    assert recipes.vouchrl("export", "run", "--out", "ship")[0] == 0 and "nf4" in Path("ship/README.md").read_text()
    PeftModel.from_pretrained(quantised(), "ship")


def test_another_quantisation_or_base_than_the_runs_fails():
    train("nf4", "run")
    other = tiny.folder(hidden_size=64, intermediate_size=128, head_dim=16, attention_bias=True)
    assert sealed.statuses(verify("run", full=True, model=other))["start"] == "fails"
    sealed.forge(Path("run"), plan=lambda plan: plan["model"]["quantisation"].update(bnb_4bit_quant_type="fp4"))
    assert sealed.statuses(verify("run", full=True))["start"] == "fails"


@pytest.mark.parametrize("kind", ["whole", "adapter", "4-bit"])
def test_narrowed_weights_are_those_that_an_engine_in_bfloat16_is_sent(kind):
    def build():
        torch.manual_seed(0)
        base = (
            quantised(dtype=torch.float32, compute=torch.float32)
            if kind == "4-bit"
            else AutoModelForCausalLM.from_pretrained(folder())
        )
        return base if kind == "whole" else get_peft_model(base, twins.lora())

    model, tokens = build(), torch.arange(5, 40)[None]
    keep_layout(model)  # as the trainer and a replay do
    sent = AutoModelForCausalLM.from_pretrained(folder())
    for name, layer in bare(model).named_modules():
        if isinstance(layer, LoraLayer):
            sent.get_submodule(name).weight.data = dequantize_module_weight(layer.base_layer) + layer.get_delta_weight(
                "default"
            )
    with torch.no_grad():
        for weight in sent.parameters():
            weight.copy_(weight.bfloat16())
        before, expected = model(tokens).logits, sent(tokens).logits
        with narrowed_weights(model):
            found = model(tokens).logits
        assert twins.distance(found, expected) < twins.distance(before, expected) / 100
        assert torch.equal(model(tokens).logits, before)


def test_the_gradient_on_4_bit_weights_is_stocks():
    def gradient(kind):
        model = quantised(dtype=torch.float32, compute=torch.float32)
        torch.manual_seed(0)
        trainer = twins.build(kind, model, twins.reward(), None, twins.lora(), twins.fixed_rollout(masked=True))
        trainer.train()
        return trainer.watch.gradients[0]

    assert twins.distance(gradient(GRPOTrainer), gradient(trl.GRPOTrainer)) < 1e-4
