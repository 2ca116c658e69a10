"""The versions of TRL and transformers whose private methods the trainer was written against."""

from importlib.metadata import version

from vouchrl.core.errors import InputError
from vouchrl.core.extras import require_extra

SUPPORTED = {"trl": "1.20", "transformers": "5.27"}


def unsupported() -> tuple[str, str] | None:
    """The first package that is installed at another version, and the command that mends it."""
    for package, minor in SUPPORTED.items():
        if (found := version(package)).split(".")[:2] != minor.split("."):
            return f"{package} {found}", f"pip install '{package}=={minor}.*'"
    return None


def require_supported() -> None:
    require_extra("train")
    if wrong := unsupported():
        raise InputError(f"{wrong[0]} is not supported, since vouchrl overrides its private methods; run: {wrong[1]}")
