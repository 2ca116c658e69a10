"""The fast loss against stock TRL's, in float32."""

import json
import logging

import pytest
import tiny
import torch
import twins

from vouchrl.train.fast import tree_attention

TOLERANCE = 1e-4


def assert_same_gradients(stock, ours):
    assert len(ours.watch.gradients) == len(stock.watch.gradients) > 0
    for pair in zip(ours.watch.gradients, stock.watch.gradients, strict=True):
        print("relative L2:", twins.distance(*pair))
        assert twins.distance(*pair) < TOLERANCE


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"peft": twins.lora, "rollout": twins.fixed_rollout(masked=True), "temperature": 0.7},
        {
            "peft": twins.lora, "beta": 0.3, "activation_checkpointing": True, "gradient_accumulation_steps": 3,
            "per_device_train_batch_size": 4, "rollout": twins.fixed_rollout(masked=True),
        },
    ],
    ids=["all-weights", "lora-masked", "lora-kl-accumulation-checkpointing"],
)  # fmt: skip
def test_families(family, settings):
    stock, ours = twins.train_both(tiny.folder(family), **settings)
    assert ours.obstacles.packed_loss is None
    assert_same_gradients(stock, ours)


ACCUMULATE = {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 4}
SETTINGS = {
    **{
        loss: {"loss_type": loss, **ACCUMULATE}
        for loss in ("grpo", "bnpo", "dr_grpo", "cispo", "sapo", "vespo", "luspo")
    },
    "kl-with-reference-model": {"beta": 0.3, "max_steps": 2, "optim": "sgd", "learning_rate": 0.1, **ACCUMULATE},
    "several-iterations": {"num_iterations": 2, "max_steps": 4, "optim": "sgd", "learning_rate": 0.1},
    "steps-within-a-batch": {
        "steps_per_generation": 4, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 4, "max_steps": 3,
        "optim": "sgd",
    },
    "batches-across-steps": {
        "steps_per_generation": 4, "gradient_accumulation_steps": 6, "per_device_train_batch_size": 4, "max_steps": 3,
        "optim": "sgd",
    },
    "sequence-ratio": {"importance_sampling_level": "sequence", "num_iterations": 2, "max_steps": 2, "optim": "sgd"},
    "entropy-bonus": {"entropy_coef": 0.1, **ACCUMULATE},
    "entropy-quantile": {"top_entropy_quantile": 0.53, **ACCUMULATE},
    "mask-truncated": {"mask_truncated_completions": True},
    "off-policy-mask": {"off_policy_mask_threshold": 0.01, "num_iterations": 2, "max_steps": 2, "optim": "sgd"},
    "padding": {"pad_to_multiple_of": 16},
    "batch-scaling": {"scale_rewards": "batch"},
    "eager": {"model_init_kwargs": {"attn_implementation": "eager"}},
    "reentrant": {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
    "dora": {"peft": lambda: twins.lora(use_dora=True)},
}  # fmt: skip


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(name):
    assert_same_gradients(*twins.train_both(tiny.folder(), rollout=twins.fixed_rollout(masked=True), **SETTINGS[name]))


@pytest.mark.parametrize("family", ["llama", "gemma2", "mistral"])
@pytest.mark.parametrize("blocks", [tree_attention._CPU_BLOCKS, (1024, 0, 2048), (128, 20, 300)])
def test_long_completions(family, blocks, monkeypatch):
    monkeypatch.setattr(tree_attention, "_CPU_BLOCKS", blocks)
    rollout = twins.fixed_rollout(masked=True, longest=1200)
    assert_same_gradients(*twins.train_both(tiny.folder(family), rollout=rollout, activation_checkpointing=True))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ({"family": "gpt2"}, "the loss, but for skipping,"),
        ({"family": "mixtral", "router_aux_loss_coef": 0.1}, "auxiliary loss"),
    ],
)
def test_an_unsupported_model_takes_trls_path_and_says_so_once(model, reason, caplog):
    with caplog.at_level(logging.WARNING, "vouchrl"):
        stock, ours = twins.train_both(tiny.folder(**model), max_steps=2, optim="sgd", **ACCUMULATE)
    assert_same_gradients(stock, ours)
    notices = [record.message for record in caplog.records if "TRL's own path" in record.message]
    assert len(notices) == 1 and reason in notices[0]


def assert_same_moves(result):
    print(result)
    assert max(result["moves"]) < TOLERANCE and result["first_gradient"] < TOLERANCE
    assert result["middle_gradient"] == 0


def test_three_adamw_steps_with_the_middle_one_skipped():
    assert_same_moves(twins.three_steps(lambda group: group == 1))


def test_two_ranks_move_as_stocks_do_and_have_the_gradient_of_one_process(tmp_path):
    twins.on_two_ranks(twins.__file__)
    alone = list(twins.gradients())
    for rank in (0, 1):
        assert max(map(twins.distance, torch.load(f"gradients-{rank}.pt"), alone)) < 1e-4
        for result in json.loads((tmp_path / f"rank-{rank}.json").read_text()):
            assert_same_moves(result)
