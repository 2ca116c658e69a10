"""Detached signatures through the user's own gpg."""

import subprocess
import tempfile
from pathlib import Path

from vouchrl.core.errors import Fault, InputError, one_line

_SECONDS = 300  # a passphrase or a hardware token may wait for a person


def _gpg(*arguments: str | Path, data: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["gpg", "--batch", *arguments], input=data, capture_output=True, timeout=_SECONDS)
    except FileNotFoundError as error:
        raise Fault("gpg is not installed") from error
    except subprocess.TimeoutExpired as error:
        raise Fault(f"gpg gave no answer within {_SECONDS} s") from error


def sign(data: bytes, key: str) -> bytes:
    done = _gpg("--armor", "--detach-sign", f"--local-user={key}", data=data)
    if done.returncode:
        raise InputError(f"gpg cannot sign with {key!r}: {one_line(done.stderr.decode(errors='replace'), 200)}")
    return done.stdout


def public_key(key: str) -> str:
    """The armoured public half of `key`, after a trial signature shows that it can sign."""
    sign(b"", key)
    return _gpg("--armor", "--export", "--export-options=export-minimal", "--", key).stdout.decode()


def signer(signed: bytes, signature: Path, public: bytes) -> str | None:
    """The fingerprint of the key in `public` that made `signature`, or None. The user's keyring is left alone."""
    with tempfile.TemporaryDirectory() as home:
        alone = ["--homedir", home, "--no-autostart", "--no-auto-key-retrieve"]
        _gpg(*alone, "--import", data=public)
        done = _gpg(*alone, "--status-fd=1", "--verify", "--", signature, "-", data=signed)
    status = {
        words[1]: words for line in done.stdout.decode(errors="replace").splitlines() if (words := line.split())[1:]
    }
    # A revoked or expired key still gives VALIDSIG, but not GOODSIG.
    return status["VALIDSIG"][-1] if not done.returncode and {"GOODSIG", "VALIDSIG"} <= status.keys() else None
