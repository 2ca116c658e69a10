"""Whether the settings files of a run's saved models are those of its start and its plan, without loading a model."""

import json
import re
from collections.abc import Iterator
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
    r"|(tokenizer|special_tokens_map|added_tokens)\.json|chat_template\.\w+"
)
_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model\.(safetensors|bin)(\.index\.json)?")

# What training and saving write into these files. None of it changes what a loaded model computes.
_REWRITTEN = {
    "config.json": {"bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "use_cache"},
    "generation_config.json": {"bos_token_id", "pad_token_id", "transformers_version", "use_cache"},
    "adapter_config.json": {"inference_mode", "peft_version"},
    "tokenizer_config.json": {"is_local", "local_files_only", "padding_side", "truncation_side"},
    "tokenizer.json": {"padding", "truncation"},
}


def saved_models(record: Record) -> list[str]:
    """The folders in which a script has saved a model, beside the run's checkpoints. The run's own folder is "."."""
    folders = {str(path.parent) for path in map(PurePosixPath, record.files) if _WEIGHTS.fullmatch(path.name)}
    return sorted(name for name in folders if not layout.is_evidence(record.path.parent, name.partition("/")[0]))


def check_model_files(record: Record, plan: Plan, claim: Claim) -> None:
    run = record.path.parent
    if loose := [name for name in map(str, record.predicate["unsealed"]) if READ_BY_LOADERS.fullmatch(Path(name).name)]:
        claim.cannot(f"{one_line(loose[0])} is outside the seal, and a loader would read it")
    if not (run / layout.START).is_dir():
        return
    start = {name.removeprefix(f"{layout.START}/") for name in record.files if name.startswith(f"{layout.START}/")}
    for fault in _start_faults(run / layout.START, start, plan):
        claim.problem(f"{layout.START}/{fault}")
    for step in layout.checkpoint_steps(run):
        name, sealed = layout.checkpoint_name(step), read_record(layout.kept_seal(run, step)).files
        added = {file.removeprefix(f"{name}/") for file in record.files if file.startswith(f"{name}/")} - sealed.keys()
        if read := sorted(filter(READ_BY_LOADERS.fullmatch, added)):
            claim.cannot(f"{name}/{read[0]} was added after sealing, and a loader would read it")
        for file in sorted(filter(READ_BY_LOADERS.fullmatch, start | sealed.keys())):
            if file not in start or file not in sealed:
                claim.problem(f"{name} and {layout.START} do not both have {file}")
            elif not _WEIGHTS.fullmatch(file) and sealed[file] != record.files[f"{layout.START}/{file}"]:
                _compare(run, name, file, plan, claim)


def _compare(run: Path, checkpoint: str, file: str, plan: Plan, claim: Claim) -> None:
    if not (keys := differing_keys(run / layout.START / file, run / checkpoint / file)):
        return
    difference = f"{checkpoint}/{file} differs from that of {layout.START} in {one_line(', '.join(keys), 100)}"
    if keys == ["eos_token_id"] and file == "generation_config.json":  # training adds the tokenizer's
        stops = [
            _as_set(json.loads((run / name / file).read_bytes()).get(keys[0])) for name in (layout.START, checkpoint)
        ]
        if stops[0] <= stops[1] <= stops[0] | set(plan["bound"]["model.stop_tokens"]):
            return
    if keys == ["base_model_name_or_path"]:
        moves = (event.get("changes", {}).get("model.source", []) for event in read_events(run))
        if json.loads((run / checkpoint / file).read_bytes())[keys[0]] in {name for move in moves for name in move}:
            claim.checked.append(f"{checkpoint} names its base model where the run found it after a resume")
            return
    claim.problem(difference)


def _as_set(ids: Any) -> set[int]:
    return set(ids) if isinstance(ids, list) else {ids} - {None}


def _normal(value: Any) -> Any:
    """PEFT saves sets of names as lists, in any order."""
    return sorted(value) if isinstance(value, list) and all(isinstance(item, str) for item in value) else value


def differing_keys(first: Path, second: Path) -> list[str]:
    """The settings in which two files of one name differ. Another version of a library may add one that is off."""
    if first.suffix != ".json":
        return [] if first.read_bytes() == second.read_bytes() else ["its text"]
    old, new = (json.loads(path.read_bytes()) for path in (first, second))
    names = (old.keys() | new.keys()) - _REWRITTEN.get(first.name, set())
    lone = {name for name in names if (name in old) != (name in new) and not old.get(name, new.get(name))}
    return sorted(name for name in names - lone if _normal(old.get(name)) != _normal(new.get(name)))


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
