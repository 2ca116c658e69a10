"""The Ed25519 key that signs records. It is made on first use."""

import contextlib
import os
import tempfile
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from vouchrl.core.errors import InputError
from vouchrl.evidence.canonical import digest


def key_path() -> Path:
    if named := os.environ.get("VOUCHRL_KEY"):
        return Path(named)
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "vouchrl" / "signing.key"


def signing_key() -> Ed25519PrivateKey:
    path = key_path()
    try:
        if not path.exists():
            _create(path)
        if path.stat().st_mode & 0o077:
            raise InputError(f"others can read the signing key; run: chmod 600 {path}")
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    except OSError as error:
        raise InputError(
            f"cannot use the signing key {path}: {error.strerror}; VOUCHRL_KEY can name another"
        ) from error
    except InputError:
        raise
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(f"{path} is not an Ed25519 private key in PEM without a password")
    return key


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    pem = Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with tempfile.NamedTemporaryFile(dir=path.parent) as file:  # readable by its owner alone
        file.write(pem)
        file.flush()
        os.fsync(file.fileno())
        with contextlib.suppress(FileExistsError):  # if two processes create a key at once, both must use the first
            os.link(file.name, path)


def public_pem(key: Ed25519PublicKey) -> str:
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def parse_public(text: str) -> Ed25519PublicKey | None:
    """The key in PEM or in hexadecimal, or None if `text` is neither."""
    with contextlib.suppress(ValueError, UnsupportedAlgorithm):
        if "-----" not in text:
            return Ed25519PublicKey.from_public_bytes(bytes.fromhex(text))
        key = serialization.load_pem_public_key(text.encode())
        return key if isinstance(key, Ed25519PublicKey) else None
    return None


def key_id(key: Ed25519PublicKey) -> str:
    """Derive the key's id as in-toto's and TUF's tools do, so that they can find the signature."""
    return digest({"keytype": "ed25519", "scheme": "ed25519", "keyval": {"public": key.public_bytes_raw().hex()}})
