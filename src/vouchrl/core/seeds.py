"""Seeds that are derived from their purpose, and so do not depend on the order in which they are requested."""

import hashlib

HELD_OUT_SEEDS = 1_000_000
"""Reset seeds below this are held out; training draws its seeds from above it."""

_SEED_LIMIT = 2**31  # what a server can hand to numpy or keep in a signed 32-bit integer


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that is a function of `parts` alone, on every machine and Python version."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def training_seed(seed: int, batch: int, group: int) -> int:
    """The reset seed that the episodes of one training group share."""
    return HELD_OUT_SEEDS + derive_seed(seed, "reset", batch, group) % (_SEED_LIMIT - HELD_OUT_SEEDS)
