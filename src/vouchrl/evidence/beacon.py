"""Verifying rounds of the drand randomness beacon offline.

Nobody can know a round in advance, so a record that contains one was made after that round's time.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from vouchrl.core.errors import MALFORMED, CheckFailed


@dataclass(frozen=True)
class Chain:
    hash: str
    public_key: str
    genesis: int
    period: int
    is_chained: bool
    """Whether each round also signs the previous signature.

    A chained beacon has its signatures on G2 and its key on G1, and an unchained one has them the other way round.
    """


CHAINS = {
    "quicknet": Chain(
        "52db9ba70e0cc0f6eaf7803dd07447a1f5477735fd3f661792ba94600c84e971",
        "83cf0f2896adee7eb8b5f01fcad3912212c437e0073e911fb90022d3e760183c8c4b450b6a0a6c3ac6a5776a2d106451"
        "0d1fec758c921cc22b0e17e63aaf4bcb5ed66304de9cf809bd274ca73bab4af5a6e9c76a4bc09e76eae8991ef5ece45a",
        1692803367,
        3,
        is_chained=False,
    ),
    "default": Chain(
        "8990e7a9aaed2ffed73dbd7092123d6f289930540d7651336225dc172e51b2ce",
        "868f005eb8e6e4ca0a47c8a77ceaa5309a47978a7c71bc5cce96366b5d7a569937c529eeda66c7293784a9402801af31",
        1595431050,
        30,
        is_chained=True,
    ),
}
LATEST_URL = f"https://api.drand.sh/{CHAINS['quicknet'].hash}/public/latest"


def check_round(published: Mapping[str, Any]) -> tuple[dict[str, Any], datetime]:
    """Verify a round, and return it with `chain` and `randomness` filled in, along with its time.

    Raises `CheckFailed` unless the chain signed it.
    """
    from py_arkworks_bls12381 import GT, G1Point, G2Point

    try:
        number, signature = published["round"], bytes.fromhex(published["signature"])
        name = "quicknet" if len(signature) == 48 else "default"
        chain, key = CHAINS[name], bytes.fromhex(CHAINS[name].public_key)
        previous = bytes.fromhex(published["previous_signature"]) if chain.is_chained else b""
        message = hashlib.sha256(previous + number.to_bytes(8, "big")).digest()
        domain = b"BLS_SIG_BLS12381G%d_XMD:SHA-256_SSWU_RO_NUL_" % (2 if chain.is_chained else 1)
        if chain.is_chained:
            ones = [G1Point.from_compressed_bytes(key), -G1Point()]
            twos = [G2Point.hash_to_curve(message, domain), G2Point.from_compressed_bytes(signature)]
        else:
            ones = [G1Point.hash_to_curve(message, domain), -G1Point.from_compressed_bytes(signature)]
            twos = [G2Point.from_compressed_bytes(key), G2Point()]
    except MALFORMED as error:
        raise CheckFailed("the drand round is malformed") from error
    whole = {"chain": name, "round": number, "signature": signature.hex()}
    whole |= {"randomness": hashlib.sha256(signature).hexdigest()}
    whole |= {"previous_signature": previous.hex()} if chain.is_chained else {}
    claims_hold = all(published.get(field, whole[field]) == whole[field] for field in ("chain", "randomness"))
    if not (claims_hold and GT.pairing_check(ones, twos)):
        raise CheckFailed(f"drand did not sign that as round {number}")
    return whole, datetime.fromtimestamp(chain.genesis + (number - 1) * chain.period, UTC)
