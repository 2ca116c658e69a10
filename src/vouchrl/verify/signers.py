"""Checking who signed a file."""

import contextlib
import os
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from vouchrl.core.errors import Fault, InputError
from vouchrl.core.text import StrPath, check_size, read_text
from vouchrl.evidence import gpg
from vouchrl.evidence.claims import Claim
from vouchrl.evidence.keys import key_id, parse_public

_KEY_LIMIT = 2**20


def check_signer(
    file: Path, signed: bytes, own: Ed25519PublicKey | None, carried: object, key: StrPath | None, claim: Claim
) -> None:
    """`signed` is what `file` holds. `own` is known to have signed it, and `carried` is a gpg key in it."""
    signature = file.with_name(file.name + ".asc")
    try:
        if carried and (fingerprint := gpg.signer(signed, signature, str(carried).encode(errors="replace"))):
            claim.checked.append(f"the gpg signature, by {fingerprint}")
        elif carried:
            claim.problem(f"{signature.name} is missing or does not fit")
    except Fault as fault:
        claim.not_checked.append(f"the gpg signature: {fault}")
    if key is None:
        signer = f"key {key_id(own)[:16]} signed" if own else "a gpg key signed" if carried else "nobody signed"
        claim.cannot(f"the signer is unknown: {signer}" + "; --key checks whose" * bool(own or carried))
    elif _signed_by(signed, signature, own, os.fspath(key)):
        claim.holds("the signer holds the given key")
    else:
        claim.problem("the record was not signed by the given key")


def _signed_by(signed: bytes, signature: Path, own: Ed25519PublicKey | None, key: str) -> bool:
    if (public := parse_public(key)) is None:
        check_size(Path(key), _KEY_LIMIT)
        data, text = Path(key).read_bytes(), ""
        with contextlib.suppress(InputError):  # gpg's own export is binary
            text = read_text(Path(key), _KEY_LIMIT)
        if "BEGIN PGP PUBLIC KEY" in text or data[:1] in (b"\x98", b"\x99", b"\xc6"):
            return gpg.signer(signed, signature, text.encode() if "BEGIN PGP" in text else data) is not None
        if (public := parse_public(text)) is None:
            raise InputError(f"{key} is not a public key; `vouchrl key` prints one, and so does `gpg --export --armor`")
    return own is not None and public == own
