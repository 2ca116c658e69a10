"""What the names of models and data in a recipe refer to."""

import re
from pathlib import Path


def beside(folder: Path, name: str) -> Path:
    """A path as a recipe in `folder` means it. Links are kept, since a virtual environment's python is one."""
    return (folder / Path(name).expanduser()).absolute()


def looks_like_hub_name(name: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) is not None
