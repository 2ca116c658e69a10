"""Finding a model by its folder or Hub name, and reading all of it but the weights."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import PeftConfig
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import find_adapter_config_file

from vouchrl.core.errors import CheckFailed, InputError, one_line
from vouchrl.evidence.record import read_record
from vouchrl.runs.layout import SEAL, checkpoint_name, checkpoint_steps
from vouchrl.runs.model_files import READ_BY_LOADERS
from vouchrl.train.recipe.paths import beside, looks_like_hub_name


@dataclass(frozen=True)
class Pretrained:
    source: str
    """The folder or Hub name of the full weights."""
    adapter: str | None
    """The folder or Hub name of a PEFT adapter on top of those weights."""
    adapter_config: Any
    config: Any
    tokenizer: Any
    generation_config: Any


def find_model(name: str, folder: Path, revision: str | None = None, trust_remote_code: bool = False) -> Pretrained:
    """A folder beside the recipe comes before a Hub model of the same name. A run's folder means its newest model."""
    path = model_folder(name, folder)
    if path.is_dir():
        _require_no_added_model(name, path)
        if not _holds_model(path):
            raise InputError(f"model {name!r}: {path} has no config.json")
        if not any(file.suffix in (".safetensors", ".bin") for file in path.iterdir()):
            raise InputError(f"model {name!r}: {path} has no weights")
    elif path.exists() or not looks_like_hub_name(name):
        raise InputError(f"model {name!r}: {path} is not a folder")
    source = str(path) if path.is_dir() else name
    try:
        return _read(source, {"revision": revision, "trust_remote_code": trust_remote_code})
    except Exception as error:  # these libraries raise many kinds, their own and their HTTP client's
        where = "cannot be read" if path.is_dir() else "is not a folder here, and cannot be read from the Hub"
        raise InputError(f"model {name!r} {where}: {one_line(error, 240)}") from error


def model_folder(name: str, folder: Path) -> Path:
    """The folder that `name` means, if it means one."""
    steps = checkpoint_steps(path := beside(folder, name))
    return path / checkpoint_name(steps[-1]) if steps and not _holds_model(path) else path


def _require_no_added_model(name: str, path: Path) -> None:
    with contextlib.suppress(CheckFailed):
        seal = read_record(path / SEAL)
        if added := sorted(filter(READ_BY_LOADERS.fullmatch, seal.present() - seal.files.keys())):
            raise InputError(
                f"model {name!r}: {added[0]} was added to {path} after sealing; use `vouchrl export` of it"
            )


def _holds_model(path: Path) -> bool:
    return (path / "config.json").is_file() or (path / "adapter_config.json").is_file()


def _read(source: str, options: dict[str, Any]) -> Pretrained:
    adapter = adapter_config = None
    tokenizer_source, tokenizer_options = source, options
    if find_adapter_config_file(source, revision=options["revision"]):
        adapter, adapter_config = source, PeftConfig.from_pretrained(source, revision=options["revision"])
        source = adapter_config.base_model_name_or_path
        options = {**options, "revision": adapter_config.revision or options["revision"]}
        if not (Path(adapter) / "tokenizer_config.json").is_file():
            tokenizer_source, tokenizer_options = source, options
    config = AutoConfig.from_pretrained(source, **options)
    tokenizer = AutoTokenizer.from_pretrained(
        tokenizer_source, truncation_side="left", padding_side="left", **tokenizer_options
    )
    if not tokenizer("text", add_special_tokens=False)["input_ids"]:
        raise ValueError("it has no tokenizer files")
    generation_config = None
    with contextlib.suppress(OSError):
        generation_config = GenerationConfig.from_pretrained(source, revision=options["revision"])
    return Pretrained(source, adapter, adapter_config, config, tokenizer, generation_config)
