"""The sampler and its tree against plain forward passes and `generate`."""

from collections import Counter

import numpy as np
import pytest
import tiny
import torch
import twins
from hypothesis import given
from hypothesis import strategies as st
from peft import get_peft_model
from transformers import AutoModelForCausalLM, GenerationConfig

from vouchrl.train.fast import attention, tree
from vouchrl.train.samplers import cache, prefill, stems
from vouchrl.train.samplers.decoding import Decoding
from vouchrl.train.samplers.prefix import PrefixSampler
from vouchrl.train.samplers.protocol import Request

CONTEXTS = [[5, 6, 7, 8, 9, 10, 11]] * 3 + [[5, 6, 7, 20, 21], [5, 6, 7], [40] * 12]
STOPS = frozenset(range(2, 259, 9))


def load(family="llama", adapted=True):
    model = AutoModelForCausalLM.from_pretrained(tiny.folder(family))
    if adapted:
        torch.manual_seed(0)
        get_peft_model(model, twins.lora())
    attention.install(model)
    return model.eval()


def assert_matches_plain_passes(model, contexts, samples, temperature=1.0):
    for context, sample in zip(contexts, samples, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([context + sample.tokens])).logits[0, len(context) - 1 : -1]
        logprobs = (logits / temperature).log_softmax(-1)
        assert sample.logprobs == pytest.approx(logprobs[range(len(logits)), sample.tokens].tolist(), abs=2e-4)
        assert sample.entropies == pytest.approx((-(logprobs.exp() * logprobs).sum(-1)).tolist(), abs=2e-4)


def requests(contexts, seeds, limits):
    return list(map(Request, contexts, seeds, limits))


def tokens_run(model):
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
    return counts


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=8), st.data())
def test_tree_shows_each_token_exactly_its_own_prefix(sequences, data):
    made = tree.Tree(sequences)
    assert len(made) == len({tuple(s[:n]) for s in sequences for n in range(1, len(s) + 1)})
    queries = np.array(sorted(data.draw(st.sets(st.integers(0, len(made) - 1), min_size=1))))
    window = data.draw(st.none() | st.integers(1, 4))
    seen = {}
    span, whole_from, alone_from = (data.draw(st.integers(least, 12)) for least in (1, 0, 0))
    for block in made.blocks(queries, span, whole_from, alone_from):
        assert block.is_chain or made.positions[block.queries].max() + 1 < alone_from
        rows = zip(block.queries, made.visible(block, window), strict=True)
        seen |= {query: block.keys[row].tolist() for query, row in rows}
        assert not block.is_chain or block.keys.tolist() in [path[: len(block.keys)].tolist() for path in made.paths]
    assert list(seen) == queries.tolist()
    for sequence, path in zip(sequences, made.paths, strict=True):
        assert made.tokens[path].tolist() == sequence and made.positions[path].tolist() == list(range(len(path)))
        for place, node in enumerate(path):
            assert node not in seen or seen[node] == path[: place + 1][-(window or 99) :].tolist()


@pytest.mark.parametrize("has_stems", [False, True])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_three_turns_match_plain_passes(family, has_stems, monkeypatch):
    monkeypatch.setattr(stems, "_LEAST_SAVING", -99 if has_stems else 99)
    monkeypatch.setattr(cache, "GROWTH", 4)
    monkeypatch.setattr(prefill, "GROWTH", 4)
    model, contexts = load(family), CONTEXTS
    sampler = PrefixSampler(model, Decoding(STOPS, temperature=0.8, loss_temperature=0.8))
    for turn in range(3):
        limits = [12, 12, 3, 12, 1, 12][: len(contexts)]
        samples = sampler.sample(requests(contexts, range(10 * turn, 10 * turn + len(contexts)), limits))
        assert_matches_plain_passes(model, contexts, samples, 0.8)
        assert turn or bool(sampler._cache.stems) == has_stems
        for sample, limit in zip(samples, limits, strict=True):
            assert STOPS.isdisjoint(sample.tokens[:-1]) and (sample.tokens[-1] in STOPS or len(sample.tokens) == limit)
        contexts = [c + s.tokens + [50] * row for row, (c, s) in enumerate(zip(contexts, samples, strict=True))][::-1][
            1:
        ]


def test_a_groups_long_prompt_is_held_once():
    model, prompts = load(), [[5] * 200 + [6 + group] * 100 for group in range(2)]
    sampler, contexts = PrefixSampler(model, Decoding(STOPS)), [prompts[row // 4] for row in range(8)]
    for turn in range(2):
        samples = sampler.sample(requests(contexts, range(8), [5] * 8))
        assert_matches_plain_passes(model, contexts, samples)
        held = (store[0][0, :, 0, :, 0].numel() for store in (sampler._cache.layers, sampler._cache.stems.layers))
        assert sum(held) <= 200 + 8 * (104 + 5 * turn) < 8 * 300 / 2
        contexts = [context + sample.tokens for context, sample in zip(contexts, samples, strict=True)]


@pytest.mark.parametrize("words", [5, 128, 1000])
def test_the_draw_in_blocks_is_that_of_one_sum_in_float64(words):
    luck = torch.Generator().manual_seed(0)
    logits = (torch.randn(3000, words, generator=luck) * 4).masked_fill(torch.arange(words) % 300 > 100, -torch.inf)
    marks = 1 - torch.rand(3000, dtype=torch.float64, generator=luck)
    marks[:2] = torch.tensor([1e-300, 1.0], dtype=torch.float64)
    tokens, logprobs, entropies = Decoding(frozenset()).choose(logits, marks, None, 0)
    assert tokens[2:].equal(torch.searchsorted(logits.double().softmax(-1).cumsum(-1), marks[:, None])[2:, 0])
    assert logprobs.isfinite().all() and entropies.isfinite().all()


def test_each_distinct_token_runs_once_and_finished_samples_leave():
    model = load()
    counts = tokens_run(model)
    sampler = PrefixSampler(model, Decoding(frozenset()))
    samples = sampler.sample(requests(CONTEXTS, range(6), [3, 2, 1, 1, 1, 1]))
    assert counts == [7 + 2 + 12, 2, 1]
    counts.clear()
    sampler.sample([Request(CONTEXTS[0] + samples[0].tokens + [60, 61], 0, 1)])
    assert counts == [3]  # the last sampled token and the two new ones


def test_a_sample_depends_on_its_seed_and_not_on_its_batch():
    model = load()
    together = PrefixSampler(model, Decoding(STOPS)).sample(requests(CONTEXTS, range(6), [10] * 6))
    alone = [PrefixSampler(model, Decoding(STOPS)).sample([Request(c, seed, 10)])[0] for seed, c in enumerate(CONTEXTS)]
    assert [sample.tokens for sample in together] == [sample.tokens for sample in alone]
    assert len({tuple(sample.tokens) for sample in together[:3]}) == 3


def test_sampling_leaves_the_model_as_it_was():
    model = load().train()
    PrefixSampler(model, Decoding(STOPS)).sample(requests(CONTEXTS, range(6), [3] * 6))
    assert all(module.training and "forward" not in vars(module) for module in model.modules())


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.8}, {"min_new_tokens": 6, "suppress_tokens": [40]}])
def test_greedy_matches_generate(settings):
    model, settings = load(), {"do_sample": False, "eos_token_id": sorted(STOPS), **settings}
    samples = PrefixSampler(model, Decoding.from_settings(settings, 1.0)).sample(requests(CONTEXTS, range(6), [12] * 6))
    for context, sample in zip(CONTEXTS, samples, strict=True):
        output = model.generate(torch.tensor([context]), GenerationConfig(max_new_tokens=12, **settings))
        assert sample.tokens == output[0, len(context) :].tolist()


@pytest.mark.parametrize("settings", [{}, {"top_k": 5}, {"top_p": 0.6, "repetition_penalty": 1.5}, {"min_p": 0.2}])
def test_draws_follow_the_distribution_of_generate(settings):
    model, context, count = load(), CONTEXTS[0], 4000
    settings = {"do_sample": True, "temperature": 0.7, "top_k": 0, **settings}
    config = GenerationConfig(max_new_tokens=1, output_scores=True, return_dict_in_generate=True, **settings)
    expected = model.generate(torch.tensor([context]), config).scores[0][0].softmax(-1)
    with torch.no_grad():
        logits = model(torch.tensor([context])).logits[:, -1]
    decoding, rows = Decoding.from_settings(settings, 0.7), logits.repeat(count, 1)
    marks, seen = torch.arange(1, count + 1, dtype=torch.float64) / count, decoding.seen([context] * count, rows)
    tokens, logprobs, _ = (part.tolist() for part in decoding.choose(rows, marks, seen, 0))
    drawn = Counter(tokens)
    assert [drawn[token] / count for token in range(tiny.VOCABULARY)] == pytest.approx(
        expected.tolist(), abs=1.5 / count
    )
    assert all(expected[token] > 0 for token in drawn)
    assert logprobs == pytest.approx((logits[0] / 0.7).log_softmax(-1)[tokens].tolist(), abs=1e-5)  # untruncated
