"""The fast paths as an accelerator runs them: placement, transfers, shapes, masks and the order of sums."""

import itertools
import random

import families
import numpy as np
import pytest
import second_device
import tiny
import torch
import torch.nn.functional as F
import twins
from peft import get_peft_model
from second_device import DEVICE
from transformers import AutoModelForCausalLM, modeling_flash_attention_utils
from trl.trainer.utils import add_fused_lm_head

import vouchrl
from vouchrl.train.fast import attention, shapes, tree_attention
from vouchrl.train.fast.agreement import Rows, plain_loss_logps
from vouchrl.train.fast.tree import Tree
from vouchrl.train.loss.packed import packed_logps
from vouchrl.train.samplers.copying import CopyingSampler
from vouchrl.train.samplers.decoding import Decoding
from vouchrl.train.samplers.prefix import PrefixSampler
from vouchrl.train.samplers.protocol import Request
from vouchrl.train.samplers.stepping import STEPS_PER_CHECK

STOPS = frozenset(range(2, 259, 30))
EVERY_SETTING = {"top_k": 50, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3, "min_new_tokens": 3}


def load(family="llama", remote=False):
    folder = tiny.folder(family) if family in tiny.FAMILIES else families.folder(family)
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    add_fused_lm_head(model)
    if family == "llama":
        torch.manual_seed(0)
        get_peft_model(model, twins.lora())
    attention.install(model)
    return second_device.moved(model.eval()) if remote else model.eval()


def ragged(luck, groups, size, prompt, completion):
    """Pairs of a prompt and a completion, with lengths up to those given."""

    def tokens(most):
        return luck.choices(range(3, 259), k=luck.randint(most // 4 + 1, most))

    return [(start, tokens(completion)) for start in [tokens(prompt) for _ in range(groups)] for _ in range(size)]


def rows_of(pairs, device="cpu"):
    left, right = (max(len(pair[side]) for pair in pairs) for side in (0, 1))
    ids = torch.tensor([[0] * (left - len(a)) + a + b + [0] * (right - len(b)) for a, b in pairs])
    return Rows(*(part.to(device) for part in (ids, (ids > 0).long(), ids[:, left:] > 0)))


def gradient(model, logps):
    parts = torch.autograd.grad(logps.sum(), [weight for weight in model.parameters() if weight.requires_grad])
    return torch.cat([part.flatten() for part in parts]).cpu()


@pytest.mark.parametrize(
    ("kind", "family", "settings"),
    [
        (PrefixSampler, "llama", EVERY_SETTING | {"suppress_tokens": [40]}),
        (PrefixSampler, "gemma2", {}),
        (CopyingSampler, "lfm2", EVERY_SETTING),
    ],
)
def test_three_turns_have_the_cpus_samples(kind, family, settings):
    def play(model):
        sampler, played = kind(model, Decoding(STOPS, **settings)), []
        contexts = [prompt for prompt, _ in ragged(random.Random(0), 3, 3, 140, 1)]
        for turn in range(3):
            samples = sampler.sample([Request(c, 10 * turn + row, 30 - 3 * row) for row, c in enumerate(contexts)])
            contexts = [c + s.tokens + [50] * row for row, (c, s) in enumerate(zip(contexts, samples, strict=True))][2:]
            played += samples
        return played

    expected, model = play(load(family)), load(family, remote=True)
    with second_device.running() as log:
        found = play(model)
    assert [sample.tokens for sample in found] == [sample.tokens for sample in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
    assert not log.racing_sums and not any(call.may_use_cudnn for call in log.calls)


@pytest.mark.parametrize("kind", [PrefixSampler, CopyingSampler])
def test_a_decoding_step_transfers_nothing(kind):
    model, counts = load(remote=True), []
    for steps in (2 * STEPS_PER_CHECK, 6 * STEPS_PER_CHECK):
        with second_device.running() as log:
            sampler = kind(model, Decoding(frozenset(), **EVERY_SETTING))
            sampler.sample([Request([5, 6, 7] * length, length, steps) for length in (1, 2, 3)])
        counts.append(log.transfers)
    # One for each check of which samples have ended. In the general tier, transformers' own code also asks at each step
    # whether its mask has any padding.
    assert counts[1] - counts[0] == {"down": 4 + (kind is CopyingSampler) * 4 * STEPS_PER_CHECK}


def test_a_pass_uploads_no_more_for_more_layers():
    counts = []
    for layers in (2, 5):
        model = second_device.moved(AutoModelForCausalLM.from_pretrained(tiny.folder(num_hidden_layers=layers)))
        attention.install(model)
        add_fused_lm_head(model)
        with second_device.running() as log:
            sampler, pairs = PrefixSampler(model, Decoding(STOPS)), ragged(random.Random(0), 2, 2, 20, 9)
            for turn in (0, 1):
                sampler.sample([Request(a + b * turn, 0, 1) for a, b in pairs])
            packed_logps(model, model.base_model, *rows_of(pairs, DEVICE))[0].sum().backward()
        counts.append(log.transfers)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("sizes", [(1024, 0, 2048), (64, 0, 300)], ids=["short", "long"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_the_packed_gradient_is_the_plain_one_and_no_sum_races(family, sizes, monkeypatch):
    monkeypatch.setattr(tree_attention, "_ACCELERATOR_BLOCKS", sizes)
    monkeypatch.setattr(tree_attention, "_PIECE", 128)
    pairs, plain, model = ragged(random.Random(1), 2, 3, 400, 300), load(family), load(family, remote=True)
    pairs += [pairs[0], (pairs[0][0], [*pairs[0][1][:9], 7, 7])]
    expected = gradient(plain, plain_loss_logps(plain, rows_of(pairs)))
    with second_device.running() as log:
        found = gradient(model, packed_logps(model, model.base_model, *rows_of(pairs, DEVICE))[0])
    assert twins.distance(found, expected) < 1e-4
    assert not log.racing_sums or family == "gpt_oss"  # whose experts add as they do in stock TRL
    assert not any(call.may_use_cudnn and call.mask_bytes for call in log.calls)


def test_the_stand_in_sees_a_wrong_device_and_a_racing_sum():
    with second_device.running() as log:
        remote = torch.ones(3).to(DEVICE).requires_grad_()
        with pytest.raises(RuntimeError, match="two devices"):
            remote + torch.ones(3)
        remote.index_select(0, torch.tensor([1, 1]).to(DEVICE)).sum().backward()
    assert log.racing_sums and log.transfers == {"up": 2}


def test_fifty_ragged_steps_stay_within_the_bound_on_shapes(monkeypatch):
    """The bound is the manual's. Five steps make most of the shapes that fifty do."""
    monkeypatch.setattr(tree_attention, "_ACCELERATOR_BLOCKS", (256, 0, 512))  # a quarter, as are the lengths
    model, luck, counts = load(remote=True), random.Random(0), []
    with second_device.running() as log:
        for step in range(50):
            pairs = ragged(luck, 2, 4, 300, 200)
            requests = [Request(prompt, step, luck.randint(1, 3)) for prompt, _ in pairs]
            PrefixSampler(model, Decoding(STOPS)).sample(requests)
            with torch.no_grad():
                packed_logps(model, model.base_model, *rows_of(pairs, DEVICE))
            counts.append(len({call.shapes for call in log.calls}))
    lengths, batches = len({shapes.length_above(n) for n in range(1, 501)}), len({*map(shapes.rows_above, range(1, 9))})
    print("shapes after 5 and 50 steps:", counts[4], counts[-1])
    assert counts[-1] <= lengths * (lengths + batches) == 40 and counts[-1] - counts[4] <= 16
    assert len({call.shapes for call in log.calls if call.may_use_cudnn}) <= lengths


def test_padding_takes_few_sizes_and_little_work():
    lengths = range(1, 2**15 + 1)
    above = [shapes.length_above(length) for length in lengths]
    assert len(set(above)) == 48 and all(
        n <= size < n + max(128, n / 8) for n, size in zip(lengths, above, strict=True)
    )
    assert {shapes.length_below(length) for length in lengths} == {0, *above}
    assert sorted({*map(shapes.rows_above, range(25))}) == [0, 1, 2, 3, 4, 6, 8, 12, 16, 24]


@pytest.mark.parametrize("remote", [False, True], ids=["cpu", "accelerator"])
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (4096, None), (None, 50.0)])
def test_masks_of_a_long_group_take_under_64_mib(window, softcap, remote, monkeypatch):
    """A prompt of 16k tokens and 8 completions of 8k. The kernel is left out, since the masks do not depend on it."""
    tree = Tree([[1] * 2**14 + [2 + row] * 2**13 for row in range(8)])

    def attend(layer, query, key, value, mask, causal=False):
        if mask is not None and mask.device == query.device:
            second_device.note_mask(getattr(mask, "real_values", mask))
        return query

    monkeypatch.setattr(tree_attention, "attend", attend)
    with second_device.running() as log:
        tokens = torch.zeros(1, 1, len(tree), 1, device=DEVICE if remote else "cpu")
        layer = attention.Layer(0, None, window, softcap, None, 0.0, None, {})
        tree_attention.TreeAttention(tree, np.arange(len(tree)), tokens.device)(layer, tokens, tokens, tokens)
    total = sum(storage.nbytes() for storage in log.masks.values())
    print("bytes of masks:", total)
    assert total < 16 * 2**20


def test_the_cpus_kernel_makes_no_copy_of_a_long_mask():
    tree, layer = (
        Tree([[1] * 2**14 + [2 + row] * 2**10 for row in range(2)]),
        attention.Layer(0, *[None] * 4, 0.0, None, {}),
    )
    tokens, queries = torch.randn(1, 1, len(tree), 8), np.arange(2**14, len(tree))
    with torch.profiler.profile(profile_memory=True) as profile:
        tree_attention.TreeAttention(tree, queries, tokens.device)(layer, tokens[:, :, queries], tokens, tokens)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 2 * 2**20


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_users_flash_attention_does_the_prefill_and_the_loss(family, monkeypatch):
    """transformers' own flash path runs, down to the kernel. That needs CUDA, so plain attention stands in for it."""
    calls = []

    def whole(q, k, v, causal, window_size=(-1, -1), softmax_scale=None):
        distance = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
        visible = (distance >= 0) & (distance <= (window_size[0] if window_size[0] >= 0 else k.shape[1]))
        heads = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(*heads, visible, scale=softmax_scale, enable_gqa=True).transpose(1, 2)

    def varlen(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        causal,
        window_size=(-1, -1),
        softmax_scale=None,
    ):
        calls.append(len(q))
        assert cu_seqlens_q.dtype == torch.int32 and (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max()) == (
            max_seqlen_q,
            max_seqlen_k,
        )
        spans = zip(
            *(itertools.starmap(slice, itertools.pairwise(x)) for x in (cu_seqlens_q, cu_seqlens_k)), strict=True
        )
        return torch.cat(
            [whole(q[None, a], k[None, b], v[None, b], causal, window_size, softmax_scale)[0] for a, b in spans]
        )

    flash = modeling_flash_attention_utils
    keywords = flash._lazy_define_process_function(varlen)
    parts = ((whole, varlen, None, flash._pad_input, flash._unpad_input), (keywords, None))
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_, **__: parts)
    monkeypatch.setattr("transformers.integrations.flash_attention.get_target_dtype", lambda *_: None)
    gradients = []
    for name in ("sdpa", "flash_attention_2"):
        model = AutoModelForCausalLM.from_pretrained(tiny.folder(family))
        model.config._attn_implementation_internal = name
        trainer = twins.build(
            vouchrl.GRPOTrainer, model, lambda completion_ids, **_: [sum(ids) % 7 for ids in completion_ids]
        )
        assert trainer.path_choice.has_tree_sampler and trainer.fast_paths.packed_loss.enabled, trainer.fast_paths
        assert trainer.path_choice.comparable == "all"
        calls.clear()
        trainer.train()
        gradients.append(trainer.watch.gradients[0])
    assert len(calls) == 4 and twins.distance(*gradients) < 1e-4  # two layers, in the prefill and in the loss
