"""Models are admitted to a tier by checks. `benchmarks/model_types.py` tries every causal type."""

import logging
import random
import re
from pathlib import Path

import census
import families
import pytest
import recipes
import sealed
import tiny
import torch
import twins
from datasets import Dataset
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    CLIPImageProcessorPil,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)
from trl import chat_template_utils

from vouchrl import GRPOTrainer
from vouchrl.train.fast import choice, tree_attention
from vouchrl.train.fast.admission import Admission
from vouchrl.train.rollouts.chat import Chat
from vouchrl.train.samplers import cache, stepping
from vouchrl.train.samplers.copying import CopyingSampler
from vouchrl.train.samplers.decoding import Decoding
from vouchrl.train.samplers.protocol import Request
from vouchrl.verify import verify

MANUAL = (Path(__file__).parent.parent / "docs/models.md").read_text()
LEFT_OUT = set(re.findall(r"`([\w-]+)`", MANUAL.partition("## The types that are left out")[2]))
NEWEST = {
    "qwen3_5_text": "general", "qwen3_5": "general", "qwen3_next": "general", "lfm2": "general", "gpt_oss": "tree",
    "gemma4_text": "general",
}  # fmt: skip
# Each was once admitted wrongly, left out needlessly, or not replayed.
HARD = ["hunyuan_v1_dense", "mamba", "opt", "jetmoe", "zamba2", "gpt2", "gemma3"]


def held_to_stock(model_type):
    trainer, gap = census.measured(model_type, "run", router_aux_loss_coef=0.0)
    assert gap < 1e-4 and census.tier(trainer) != "neither", trainer.fast_paths
    assert trainer.checks.logprobs_not_checked["no advantage, so no forward pass"]
    return trainer


@pytest.mark.parametrize("model_type", [*NEWEST, *HARD])
def test_the_newest_families_have_stocks_gradient_and_verify(model_type):
    assert census.tier(held_to_stock(model_type)) == NEWEST.get(model_type) or model_type in HARD
    result = verify("run", full=True)
    assert result["verdict"] == "pass", result["problems"] + result["undecided"]


@pytest.mark.parametrize("model_type", random.Random(0).sample(sorted(set(families.TYPES) - LEFT_OUT), 20))
def test_a_seeded_sample_of_the_types_that_the_manual_does_not_leave_out(model_type):
    held_to_stock(model_type)


def test_the_manual_leaves_out_a_tenth_at_most_of_the_types_that_stock_trains():
    table, _, untrained = MANUAL.partition("## The types that are left out")[2].partition("Stock TRL does not train")
    left, others = (set(re.findall(r"`([\w-]+)`", part)) & set(families.TYPES) for part in (table, untrained))
    assert left and len(left) <= 0.1 * (len(families.TYPES) - len(others))


def test_a_hybrid_resumes_exactly_over_several_turns(server):
    recipe = recipes.write(f'url = "{server}/say"\nactions = "text"\neval_episodes = 2', families.folder("lfm2"))
    assert recipes.run(recipe, out="unbroken")["checks"]["logprobs"]
    recipes.run(recipe, out="run", stop_after_step=1)
    recipes.run(recipe, out="run")
    assert sealed.outcome("run") == sealed.outcome("unbroken")
    assert verify("run", full=True, gym_url=f"{server}/say")["verdict"] == "pass"


def test_the_general_tier_prefills_a_group_once_and_drops_finished_samples():
    model, shapes = AutoModelForCausalLM.from_pretrained(families.folder("lfm2")), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: shapes.append(tuple(inputs[0].shape)))
    requests = [Request([5, 6, 7, 8][row // 3 :], row, limit) for row, limit in enumerate([3, 1, 2, 1, 3])]
    together = CopyingSampler(model, Decoding(frozenset())).sample(requests)
    assert shapes == [(2, 4), (3, 1), (2, 1)]
    alone = [CopyingSampler(model, Decoding(frozenset())).sample([request])[0] for request in requests]
    assert [sample.tokens for sample in together] == [sample.tokens for sample in alone]


def test_the_general_tier_makes_no_pass_for_a_group_without_signal():
    trainer, rows = sealed.trainer("run", census.reward, families.folder("lfm2"), census.PROMPTS, **census.SETTINGS), []
    assert trainer.path_choice.comparable == "all"
    hook = trainer.model.get_input_embeddings().register_forward_hook
    hook(lambda _, inputs, __: rows.append(len(inputs[0])) if torch.is_grad_enabled() else None)
    trainer.train()
    assert rows == [8]


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("lfm2", {}, "tokens meet outside"),
        ("qwen2_moe", {"sliding_window": 200}, "mask is not a causal one"),
    ],
)
def test_what_no_short_probe_shows_in_bfloat16_still_keeps_a_model_out_of_the_tree(
    model_type, changes, reason, monkeypatch
):
    """The second has a window that its layers do not hand to the attention function."""
    model = AutoModelForCausalLM.from_pretrained(families.folder(model_type), dtype=torch.bfloat16, **changes)
    for module in model.modules():
        if "sliding_window" in vars(module):
            module.sliding_window = None
    assert reason in Admission(model).why_no_tree


def test_the_checks_leave_no_trace():
    model = AutoModelForCausalLM.from_pretrained(families.folder("lfm2"), dtype=torch.bfloat16).train()
    state = torch.get_rng_state()
    assert Admission(model).sampler is CopyingSampler
    assert torch.equal(state, torch.get_rng_state()) and all(module.training for module in model.modules())
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("has_image", [False, True])
def test_a_model_that_takes_images_is_sampled_by_trl_when_a_prompt_has_one(has_image):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    template = "{% for m in messages %}{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}{% endfor %}"
    pixels = CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    processor = LlavaProcessor(pixels, tokenizer, 4, "default", template, num_additional_image_tokens=1)
    eye = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    text = AutoConfig.from_pretrained(tiny.folder(vocab_size=len(tokenizer)))
    model = LlavaForConditionalGeneration(LlavaConfig(vision_config=eye, text_config=text, image_token_id=259))
    Image.new("RGB", (8, 8), "red").save("red.png")
    parts = [{"type": "image", "image": "red.png"}] * has_image + [{"type": "text", "text": "what is it?"}]
    data, looks = Dataset.from_list([{"prompt": [{"role": "user", "content": parts}]}] * 3), []
    trainer = GRPOTrainer(model, sealed.varied, twins.config(max_completion_length=3), data, processing_class=processor)
    model.model.vision_tower.register_forward_hook(lambda *_: looks.append(torch.is_grad_enabled()))
    trainer.train()
    assert looks == [False, True] * has_image and bool(trainer.checks.logprobs) != has_image


@pytest.fixture
def unqualified(monkeypatch):
    monkeypatch.setattr(choice, "is_qualified", lambda *_: False)


def breaking(monkeypatch, module, name, how):
    """Break a kernel, for sequences longer than those that admit a model."""
    kernel = getattr(module, name)

    def broken(layer, query, key, *rest, **options):
        output = kernel(layer, query, key, *rest, **options)
        if key.shape[2] < 24:
            return output
        if how == "raises":
            raise RuntimeError("no kernel for this device")
        return output * 2 if how == "disagrees" else output * 2 - output.detach()

    monkeypatch.setattr(module, name, broken)


PROMPTS = [f"a prompt that is long enough, number {number}" for number in range(6)]


@pytest.mark.parametrize("how", ["raises", "disagrees", "has another gradient"])
def test_a_packed_loss_that_fails_its_first_batch_falls_back(how, unqualified, monkeypatch, caplog):
    plain = sealed.trainer("plain", prompts=PROMPTS, max_steps=2)
    plain.set_fast_paths(sampler=False, packed_loss=False)
    plain.train()
    breaking(monkeypatch, tree_attention, "attend", how)
    trainer = sealed.trainer("run", prompts=PROMPTS, max_steps=2)
    trainer.set_fast_paths(sampler=False)
    assert trainer.fast_paths.packed_loss.enabled
    with caplog.at_level(logging.WARNING, "vouchrl"):
        trainer.train()
    assert "first batch on" in (reason := trainer.fast_paths.packed_loss.reason) and reason in caplog.text
    assert [event["reason"] for event in sealed.events("run", "fast_path")] == [reason]
    assert twins.distance(trainer.watch.gradients[0], plain.watch.gradients[0]) < 1e-4
    assert verify("run", replay="all")["verdict"] == "pass"


@pytest.mark.parametrize("kind", ["script", "recipe"])
@pytest.mark.parametrize("to_trl", [False, True])
def test_a_sampler_that_fails_its_first_batch_falls_back(kind, to_trl, unqualified, monkeypatch):
    breaking(monkeypatch, cache, "attend", "disagrees")
    sample = stepping.SteppingSampler.sample
    if to_trl:
        monkeypatch.setattr(
            stepping.SteppingSampler, "sample", lambda s, r: sample(s, r) if len(r[0].context) < 20 else 1 / 0
        )
    if kind == "script":
        paths = sealed.train("run", prompts=PROMPTS, max_steps=2).fast_paths.as_json()
    else:
        paths = recipes.run(recipes.write(f'{recipes.DATA}\nsystem_prompt = "{PROMPTS[0]}"'), out="run")["fast_paths"]
    assert paths["sampler"]["on"] != to_trl and paths["packed_loss"]["on"]
    assert [event["name"] for event in sealed.events("run", "fast_path")] == ["sampler"]
    assert sealed.statuses(verify("run", replay="all"))["samples"] == ("not_checked" if to_trl else "holds")


def test_a_first_batch_that_agrees_changes_nothing(monkeypatch):
    sealed.train("qualified", sealed.restless, max_steps=2)
    monkeypatch.setattr(choice, "is_qualified", lambda *_: False)
    sealed.train("run", sealed.restless, max_steps=2)
    assert sealed.outcome("run") == sealed.outcome("qualified") and not sealed.events("run", "fast_path")


@pytest.mark.parametrize(
    ("closed", "closes_twice", "start"),
    [(True, False, "<|start|>user"), (False, False, "<|end|><|start|>user"), (True, True, "<|end|><|start|>user")],
)
def test_gpt_oss_closes_a_turn_once(closed, closes_twice, start):
    """Its model ends a reply on <|return|>, and its template closes one in the history with <|end|>."""
    tokenizer = tiny.tokenizer(chat_template_utils.gptoss_chat_template)
    controls = [f"<|{name}|>" for name in ("return", "call", "start", "end", "message", "channel")]
    tokenizer.add_special_tokens({"additional_special_tokens": controls})
    chat = Chat(tokenizer, tokenizer.convert_tokens_to_ids(controls[:2]), {}, closes_twice)
    assert tokenizer.decode(chat.encode_answer({"role": "user", "content": "go on"}, closed)).startswith(start)
    result = tokenizer.decode(chat.encode_answer({"role": "tool", "name": "add", "content": "3"}, closed))
    assert result.startswith("<|start|>functions" if closed else "<|call|>")
