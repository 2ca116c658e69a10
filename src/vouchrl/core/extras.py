"""The package's extras, and the command that adds one to this very install."""

import importlib.util
import json
import shlex
from urllib.parse import unquote, urlsplit

from vouchrl.core.errors import InputError

EXTRAS = {
    "train": ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "pyarrow"),
    "serve": ("openenv", "uvicorn"),
    "lean": ("rattler",),
    "triage": ("sklearn",),
    "ray": ("ray",),
    "vllm": ("vllm",),
    "qlora": ("bitsandbytes",),
}


def absent(*modules: str) -> list[str]:
    return [module for module in modules if importlib.util.find_spec(module) is None]


def install_command(extra: str) -> str:
    """Return the pip command that adds `extra` to this installation.

    It names the folder, wheel or repository that this copy came from, since the name `vouchrl` on a package index may
    belong to someone else.
    """
    from importlib import metadata

    try:
        origin = json.loads(metadata.distribution("vouchrl").read_text("direct_url.json") or "")
    except (metadata.PackageNotFoundError, ValueError):
        return f"pip install '.[{extra}]' in a checkout of vouchrl"
    url = origin["url"]
    if "vcs_info" in origin:
        url += f"@{origin['vcs_info']['commit_id']}"
        url = url.replace("file:///", "file://localhost/")  # older pips refuse a URL with no host
        return f"pip install {shlex.quote(f'vouchrl[{extra}] @ git+{url}')}"
    is_editable = origin.get("dir_info", {}).get("editable", False)
    wanted = f"{unquote(urlsplit(url).path)}[{extra}]" if url.startswith("file:") else f"vouchrl[{extra}] @ {url}"
    return f"pip install {'-e ' * is_editable}{shlex.quote(wanted)}"


def require_extra(extra: str, *modules: str) -> None:
    """Raise `InputError` unless `modules` are installed. By default they are all the modules that `extra` provides."""
    if missing := absent(*modules or EXTRAS[extra]):
        raise InputError(f"{missing[0]} is not installed; run: {install_command(extra)}")


def require_extras(*extras: str) -> None:
    """Raise `InputError` if any of `extras` is missing, with one command that installs all the missing ones."""
    if lacking := [extra for extra in extras if absent(*EXTRAS[extra])]:
        require_extra(",".join(lacking), *EXTRAS[lacking[0]])
