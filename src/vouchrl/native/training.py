"""Supervised training of the first generation, on examples generated from a seed."""

import logging
import random
import re

import torch
from torch.nn import functional

from vouchrl.core.seeds import derive_seed
from vouchrl.native import blob
from vouchrl.native.model import Policy
from vouchrl.riscv import phrasings
from vouchrl.riscv.tasks import OPERATIONS, task

STEPS = 1200

_BATCH = 64
_RATE = 6e-3
_NOISE = 0.15

log = logging.getLogger(__name__)


def _noisy(tokens: list[int], neutral: list[int], rng: random.Random) -> list[int]:
    """Insert neutral and unknown words, and mask some neutral ones, so that the policy tolerates unseen wording."""
    noisy = []
    for token in [*tokens, None]:
        while rng.random() < _NOISE:
            noisy += [rng.choice([0, rng.choice(neutral)]) for _ in range(rng.randint(1, 2))]
        if token is not None:
            noisy.append(0 if token in neutral and rng.random() < _NOISE else token)
    return noisy


def train(seed: int, steps: int = STEPS) -> blob.Weights:
    """Train a first generation. On one machine, the same seed gives the same weights."""
    words = sorted(set(blob.word_hashes(re.sub("<.>", " ", phrasings.TRAINING_TEXT))))
    rng = random.Random(seed)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(seed))
        policy = Policy([0, *words, *[0] * (blob.WORDS - 1 - len(words))])
        meaning = torch.nn.Linear(blob.TEXT, len(OPERATIONS) + 1)  # an auxiliary head, discarded after training
    untrained = policy.weights()
    neutral = untrained.tokens(phrasings.NEUTRAL)
    optimiser = torch.optim.AdamW([*policy.parameters(), *meaning.parameters()], _RATE, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _RATE, total_steps=steps + 1, pct_start=0.1)
    for step in range(steps):
        tasks = [task(rng.getrandbits(62), length=48 if step % 16 == 15 else 10) for _ in range(_BATCH)]
        text = policy.read([_noisy(untrained.tokens(one.command), neutral, rng) for one in tasks])
        asked = [len(OPERATIONS) if one.family == "keep" else list(OPERATIONS).index(one.operation) for one in tasks]
        loss = -policy.log_probability(text, [one.window for one in tasks], [one.solution for one in tasks]).mean()
        optimiser.zero_grad()
        (loss + functional.cross_entropy(meaning(text), torch.tensor(asked))).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        if (step + 1) % 400 == 0:
            log.info("training the first generation: step %d of %d, loss %.3f", step + 1, steps, loss.item())
    with torch.no_grad():
        for head in policy.heads.values():
            head.clamp_(-blob.MOST_WEIGHT, blob.MOST_WEIGHT)
    return policy.weights()
