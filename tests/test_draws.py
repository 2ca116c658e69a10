"""A token's distance from its draw, where top-k, top-p and min-p make the intervals jump."""

import math

import pytest
import torch

from vouchrl.train.samplers.decoding import Decoding
from vouchrl.verify.draws import _distances

CUTS = [
    {},
    {"top_k": 1},
    {"top_k": 5},
    {"top_p": 0.3},
    {"top_p": 0.9},
    {"min_p": 0.1},
    {"min_p": 0.6},
    {"top_k": 4, "top_p": 0.8},
    {"top_k": 8, "top_p": 0.95, "min_p": 0.05},
]


@pytest.mark.parametrize("error", [0.002, 0.05, 0.3])
@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("cuts", CUTS, ids=str)
def test_an_honest_token_is_no_further_than_its_logits_were_off(cuts, has_ties, error):
    luck, decoding = torch.Generator().manual_seed(0), Decoding(frozenset(), **cuts)
    ours = 2 * torch.randn(4000, 24, generator=luck)
    if has_ties:
        theirs = (ours / error).round() * error
    else:
        theirs = ours + error * (torch.rand(ours.shape, generator=luck) - 0.5)
    draws = torch.rand(len(ours), generator=luck, dtype=torch.float64)
    tokens = decoding.choose(theirs, 1 - draws, None, 0)[0]
    assert _distances(ours, tokens[:, None], (1 - draws).tolist(), decoding).max() <= 1.5 * error


@pytest.mark.parametrize("cuts", [{"top_k": 2}, {"top_p": 0.75}, {"min_p": 0.2}], ids=str)
def test_a_token_far_from_the_cut_cannot_be_left_out_to_excuse_another(cuts):
    scores = torch.tensor([[0.6, 0.33, 0.05, 0.02]]).log()
    distance = _distances(scores, torch.tensor([[0]]), [0.9], Decoding(frozenset(), **cuts))
    assert math.log(2) <= distance <= math.log(9 / (0.6 / 0.33)) + 1e-5
