"""The CPU's shortcuts for a frozen model that was released in 16 bits: packed weights, reused prompts and the head."""

from unittest import mock

import pytest
import sealed
import tiny
import torch
import twins
from transformers import AutoModelForCausalLM

from vouchrl.train.fast import frozen, linear, reuse
from vouchrl.train.fast.head import frozen_head
from vouchrl.verify import verify

pytestmark = pytest.mark.skipif(not frozen._has_kernel() or twins.ON_GPU, reason="it needs an x86 CPU with AVX2")

PROMPTS = [f"Here is a beginning that every task has. {number} " + "and more " * 7 * number for number in range(6)]


@pytest.fixture
def products():
    """The number of rows of each packed product."""
    rows, product = [], frozen.Pack._product
    with mock.patch.object(frozen.Pack, "_product", lambda pack, x: rows.append(len(x)) or product(pack, x)):
        yield rows


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_gradient_is_stock_trls(family, products):
    stock, ours = twins.train_both(tiny.folder(family, released=True), peft=twins.lora, temperature=0.7)
    assert ours.path_choice.has_tree_sampler and ours.fast_paths.packed_loss.enabled and max(products) > 50
    assert twins.distance(ours.watch.gradients[0], stock.watch.gradients[0]) < 1e-4


@pytest.mark.parametrize(
    ("adapter", "settings"),
    [
        ({"target_modules": ["q_proj", "v_proj"], "rank_pattern": {"v_proj": 2}}, {"beta": 0.3}),
        ({"bias": "all"}, {"entropy_coef": 0.1}),
    ],
)
def test_so_it_is_with_other_adapters_and_losses(adapter, settings):
    def peft():
        return twins.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | adapter)

    stock, ours = twins.train_both(tiny.folder("qwen2", released=True), peft=peft, **settings)
    assert twins.distance(ours.watch.gradients[0], stock.watch.gradients[0]) < 1e-4


@pytest.mark.parametrize("settings", [{}, {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}])
def test_reusing_the_prompts_products_saves_work_and_changes_no_bit(settings, products, monkeypatch):
    def work(name):
        products.clear()
        sealed.train(name, model=tiny.folder(released=True), prompts=PROMPTS, adapter={}, max_steps=3, **settings)
        return sum(products)

    reusing = work("reusing")
    monkeypatch.setattr(reuse, "MOST_BYTES", 0)
    assert reusing < 0.8 * work("plain") and sealed.outcome("reusing") == sealed.outcome("plain")
    result = verify("reusing", replay="all")
    assert result["verdict"] == "pass" and not result["unseen"]["weights"]


def test_only_frozen_weights_that_fit_are_packed_and_a_change_is_seen():
    def is_packed(model):
        return {linear.is_packed(forward) for forward in linear.sampling_forwards(model).values()}

    wide, model = (AutoModelForCausalLM.from_pretrained(tiny.folder(released=fits)) for fits in (False, True))
    assert is_packed(wide.requires_grad_(False)) == is_packed(model) == {False}
    assert is_packed(model.requires_grad_(False)) == {True}
    layer, rows = model.lm_head, torch.randn(1, 3, 32)
    for change in (lambda weight: weight[7].mul_(2), lambda weight: weight[9].add_(1e-4)):
        change(layer.weight.data)
        assert torch.allclose(linear.sampling_forwards(model)[layer](rows), layer(rows), atol=2e-6, rtol=0)


@pytest.mark.parametrize("confidence", [0.0, 3.0])
def test_the_head_keeps_the_gradient_of_a_token_that_is_nearly_certain(confidence):
    luck = torch.Generator().manual_seed(0)
    weight, targets = torch.randn(70_000, 64, generator=luck), torch.randint(70_000, (300,), generator=luck)
    hidden = (0.2 * torch.randn(300, 64, generator=luck) + 0.25 * confidence * weight[targets]).requires_grad_()
    logps, entropies = frozen_head(hidden, weight, targets, 0.9, None)
    exact = (0.9 * hidden.double() @ weight.double().T).log_softmax(-1)
    expected = exact.gather(1, targets[:, None])[:, 0]
    assert (expected.max() > -1e-8) == bool(confidence)
    assert torch.allclose(entropies.double(), -(exact.exp() * exact).sum(-1), atol=1e-4)
    ours, theirs = (torch.autograd.grad(part.sum(), hidden)[0] for part in (logps, expected))
    rows = expected < -1e-11  # beyond which float64 has no answer either
    assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1))[rows].max() < 1e-3
    assert (logps / expected - 1)[rows].abs().max() < 1e-3


def test_a_rows_product_does_not_depend_on_the_other_rows():
    layer, rows = torch.nn.Linear(1100, 70).bfloat16().float().requires_grad_(False), torch.randn(400, 1100)
    [whole] = (pack := frozen.pack_of([layer]))(rows)
    assert all(pack(rows[-count:])[0].equal(whole[-count:]) for count in range(1, 400))
