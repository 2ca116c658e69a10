"""The versions of TRL and transformers whose private methods the trainer was written against."""

from importlib.metadata import version

from vouchrl.core.errors import InputError, require_extra

SUPPORTED = {"trl": "1.20", "transformers": "5.27"}


def require_supported() -> None:
    require_extra("train", "torch", "transformers", "trl", "peft")
    for package, minor in SUPPORTED.items():
        if (found := version(package)).split(".")[:2] != minor.split("."):
            raise InputError(
                f"{package} {found} is not supported: vouchrl overrides private methods of {package} {minor}; "
                f"run: pip install '{package}=={minor}.*'"
            )
