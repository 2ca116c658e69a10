"""Whether the settings files of a run's saved models are those of its start and its plan, without loading a model."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from vouchrl.core.errors import one_line
from vouchrl.evidence.claims import Claim
from vouchrl.evidence.record import Record, read_record
from vouchrl.runs import layout
from vouchrl.runs.events import read_events
from vouchrl.runs.plans import FREE_OF_ADAPTER, Plan

READ_BY_LOADERS = re.compile(
    r"(adapter_|generation_|tokenizer_)?config\.json|(adapter_|pytorch_)?model\.(safetensors|bin)(\.index\.json)?"
    r"|(tokenizer|special_tokens_map|added_tokens)\.json|chat_template\.\w+|additional_chat_templates(/.*)?"
)
_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model\.(safetensors|bin)(\.index\.json)?")
_TENSORS = (".safetensors", ".safetensors.index.json")
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|reference|grpo_state_\d+)\.pt|rng_state(_\d+)?\.pth|training_args\.bin"
    r"|(trainer|entropy_ctrl)_state\.json|(.*/)?README\.md"
)

# What training and saving write into these files. None of it changes what a loaded model computes.
_REWRITTEN = {
    "config.json": {"bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "use_cache"},
    "generation_config.json": {"bos_token_id", "pad_token_id", "transformers_version", "use_cache"},
    "adapter_config.json": {"inference_mode", "peft_version"},
    "tokenizer_config.json": {"is_local", "local_files_only", "padding_side", "truncation_side"},
    "tokenizer.json": {"padding", "truncation"},
}


def has_weights(files: Iterable[str]) -> bool:
    """Whether a loader would find a model or an adapter among the files of one folder."""
    return any(map(_WEIGHTS.fullmatch, files))


def saved_models(record: Record) -> list[str]:
    """The folders in which a script has saved a model, beside the run's checkpoints.

    The run's own folder is ".". People load it as the run's model, so it counts even if its weights are not sealed.
    """
    run = record.path.parent
    names = map(PurePosixPath, [*record.files, *(path.name for path in run.iterdir())])
    folders = {str(path.parent) for path in names if _WEIGHTS.fullmatch(path.name)}
    own = {layout.checkpoint_name(step) for step in layout.sealed_steps(run)} | {layout.START, layout.ADOPTED}
    return sorted(name for name in folders if name.partition("/")[0] not in own)


def files_within(record: Record, folder: str) -> set[str]:
    return {name.removeprefix(f"{folder}/") for name in record.files if name.startswith(f"{folder}/")}


def check_model_files(record: Record, plan: Plan, claim: Claim) -> None:
    run = record.path.parent
    folders = {path.name for path in run.iterdir() if path.is_dir() and not path.is_symlink()}
    for name in sorted(set(map(str, record.predicate["unsealed"])) - {layout.SET_ASIDE}):
        is_link = "/" in name and READ_BY_LOADERS.fullmatch(name.partition("/")[2])
        is_folder = name in folders
        if is_link or (is_folder and any(_WEIGHTS.fullmatch(path.name) for path in (run / name).iterdir())):
            claim.cannot(f"{one_line(name)} is outside the seal, and a loader would read it")
    if not (start := files_within(record, layout.START)):
        return
    if plan["lora"] and plan["env"]["kind"] == "script" and "adapter_config.json" not in start:
        claim.cannot("the script gave its adapter a name, so it is saved in a folder that people have to know of")
        return
    for fault in _start_faults(run / layout.START, start, plan):
        claim.problem(f"{layout.START}/{fault}")
    for step in layout.checkpoint_steps(run):
        name, sealed = layout.checkpoint_name(step), read_record(layout.kept_seal(run, step)).files
        if read := sorted(filter(READ_BY_LOADERS.fullmatch, files_within(record, name) - sealed.keys())):
            claim.cannot(f"{name}/{read[0]} was added after sealing, and a loader would read it")
        for file in sorted(file for file in start | sealed.keys() if not _TRAINING_STATE.fullmatch(file)):
            if file in start and file in sealed:
                if not file.endswith(_TENSORS) and sealed[file] != record.files[f"{layout.START}/{file}"]:
                    _compare(run, name, file, plan, claim)
            elif READ_BY_LOADERS.fullmatch(file) or plan["env"]["kind"] != "script":
                claim.problem(f"{name} and {layout.START} do not both have {one_line(file)}")
            else:  # a subclass may save its own
                claim.cannot(f"{name} and {layout.START} do not both have {one_line(file)}, which a loader may read")


def _compare(run: Path, checkpoint: str, file: str, plan: Plan, claim: Claim) -> None:
    paths = [run / folder / file for folder in (layout.START, checkpoint)]
    if not (keys := differing_keys(*paths)):
        return
    if keys == ["eos_token_id"] and file == "generation_config.json":  # training adds the tokenizer's
        first, later = (_as_set(json.loads(path.read_bytes()).get(keys[0])) for path in paths)
        if first <= later <= first | set(plan["bound"]["model.stop_tokens"]):
            return
    moved = {name for event in read_events(run) for name in event.get("changes", {})}
    difference = f"{checkpoint}/{file} differs from that of {layout.START} in {one_line(', '.join(keys), 100)}"
    if keys == ["base_model_name_or_path"] and "model.source" in moved:
        claim.checked.append(f"{checkpoint} names its base model where the run found it after a resume")
    elif moved & {"package.peft", "package.tokenizers", "package.transformers"}:
        claim.cannot(f"{difference}, and the run was resumed on other versions of the libraries that write it")
    else:
        claim.problem(difference)


def _as_set(ids: Any) -> set[int]:
    return set(ids) if isinstance(ids, list) else {ids} - {None}


def _normal(value: Any) -> Any:
    """PEFT saves sets of names as lists, in any order."""
    return sorted(value) if isinstance(value, list) and all(isinstance(item, str) for item in value) else value


def differing_keys(first: Path, second: Path) -> list[str]:
    """The settings in which two files of one name differ."""
    if first.suffix != ".json":
        return [] if first.is_file() and first.read_bytes() == second.read_bytes() else ["its contents"]
    old, new = (json.loads(path.read_bytes()) for path in (first, second))
    if first.name == "adapter_config.json":
        old, new = ({name: _normal(value) for name, value in config.items()} for config in (old, new))
    names = (old.keys() | new.keys()) - _REWRITTEN.get(first.name, set())
    return sorted(name for name in names if old.get(name, ...) != new.get(name, ...))


def _start_faults(start: Path, files: set[str], plan: Plan) -> Iterator[str]:
    facts, adapter = plan["model"], plan["lora"]
    if ("adapter_config.json" in files) != (adapter is not None) or ("config.json" in files) == (adapter is not None):
        yield " has not the kind of model that the plan trains: an adapter, or all weights"
    elif adapter is None:
        config = json.loads((start / "config.json").read_bytes())
        if "transformers_weights" in config:
            yield "config.json names another file of weights"
        if (config["model_type"], config.get("dtype", facts["dtype"])) != (facts["type"], facts["dtype"]):
            yield "config.json has another type of model or of weights than the plan"
    else:
        config = json.loads((start / "adapter_config.json").read_bytes())
        for name in sorted((config.keys() | adapter.keys()) - FREE_OF_ADAPTER):
            if _normal(config.get(name)) != _normal(adapter.get(name)):
                yield f"adapter_config.json has another {one_line(name, 60)} than the plan"
        for named in (config, adapter):
            is_same = (named["base_model_name_or_path"] or facts["source"]) == facts["source"]
            if not is_same or named.get("revision") != adapter.get("revision"):
                yield "adapter_config.json names another base model than the plan"
        if not str((config.get("auto_mapping") or {}).get("parent_library", "transformers.")).startswith(
            "transformers."
        ):
            yield "adapter_config.json names a module to import"
