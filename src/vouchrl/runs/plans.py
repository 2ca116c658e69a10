"""The plan: what a run is `bound` to, which a resume must keep, and what is only `recorded`, which it may change."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

from vouchrl.core.errors import CheckFailed, require_format
from vouchrl.core.prompts import as_text
from vouchrl.core.text import cut
from vouchrl.evidence.canonical import digest, parse
from vouchrl.evidence.files import is_plain_file
from vouchrl.runs.layout import PLAN, PLAN_FORMAT


class ModelFacts(TypedDict):
    """Where the model came from, and how replay has to load it."""

    source: str
    adapter: NotRequired[str | None]
    """The folder or Hub name of the adapter that a recipe went on training."""
    revision: str | None
    type: str
    files: dict[str, str]
    dtype: str
    quantisation: NotRequired[dict[str, Any]]
    """The settings with which bitsandbytes quantised it to 4 bits, and the `dtype` that it had before."""
    attention: str | None
    has_ref_adapter: bool
    not_trained: list[str]
    padding_token: NotRequired[int | None]
    """The token whose embedding got no gradient. It is the model's as loaded, whatever its saved files say."""
    start_sha256: str
    full_precision: bool


class Parent(TypedDict):
    """A plan's link to the checkpoint that its run began from."""

    seal_sha256: str
    step: int
    weights_sha256: str | None
    signer: str
    run: str
    """Where the parent was, relative to the new run. The digests identify it, and this only helps to find it."""


class Plan(TypedDict):
    """The contents of `plan.json`. `RunWriter.start` adds the last keys, from `adopted` on."""

    format: int
    model: ModelFacts
    env: dict[str, Any]
    lora: dict[str, Any] | None
    grpo: dict[str, Any]
    fast_paths: dict[str, Any]
    own_advantages: bool
    own_rewards: NotRequired[bool]
    own_sampler: bool
    overrides: NotRequired[dict[str, list[str]]]
    """For each of TRL's jobs that a script does in its own way, the names of the functions that do it."""
    against_replay: str | None
    bound: dict[str, Any]
    recorded: dict[str, Any]
    audit: NotRequired[dict[str, Any]]
    adopted: NotRequired[dict[str, Any] | None]
    parent: NotRequired[Parent]
    files: NotRequired[dict[str, str]]


Changes = dict[str, list[Any]]
"""For each name, its old value and its new one."""

LENGTH = ("grpo.max_steps", "grpo.num_train_epochs")
"""The bound settings that `--extend` may raise."""

FREE_OF_ADAPTER = {"auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"}
"""The settings of an adapter that say where it came from, and so are not bound."""

MOST_ROUNDS = 64
"""The limit on `sampling.refill` and on `sampling.rest`."""

_MOST_NAMED = 5


def read_plan(run: Path) -> Plan:
    if not is_plain_file(run / PLAN):
        raise CheckFailed(f"{PLAN} is missing")
    try:
        plan = parse((run / PLAN).read_bytes())
        version = plan["format"]
    except (ValueError, LookupError) as error:
        raise CheckFailed(f"{PLAN} is damaged") from error
    require_format(run / PLAN, version, PLAN_FORMAT)
    return cast(Plan, plan)


class Origin(NamedTuple):
    """Where the ledger's chain starts. Equal runs in other places share it, and so have equal ledgers."""

    head: str
    step: int
    """The step at which the ledger starts: 0, or the step of the checkpoint that the run began from."""


def origin(plan: Plan) -> Origin:
    adopted = plan.get("adopted")
    return Origin(digest(plan["bound"]), int(adopted["step"]) if adopted else 0)


def value_name(grader: str, value: str) -> str:
    """The bound name of a value that a script's grader uses. The empty `value` is the grader itself."""
    return f"{grader}:{value}" if value else grader


def split_name(name: str) -> tuple[str, str]:
    """The reverse of `value_name`."""
    grader, _, value = name.partition(":")
    return grader, value


def overridden(plan: Plan, job: str) -> str | None:
    """The script's own code that does one of TRL's jobs, such as "advantages" or "text", if the plan names any."""
    if plan["env"]["kind"] != "script":
        return None
    if "overrides" in plan:
        return ", ".join(map(str, plan["overrides"].get(job, []))) or None
    flag = plan.get("own_rewards") if job == "rewards" else plan["own_advantages"]
    return "a subclass of the trainer" if flag else None


def has_own_rollout(plan: Plan) -> bool:
    """Whether a script's own code made the episodes: a rollout function, tools or environments."""
    return any(name.startswith(("rollout_func", "tool.", "environment.")) for name in plan["bound"])


def why_not_exact(plan: Plan) -> str | None:
    """Why a resume or a replay of the run may differ from it by rounding, even on the same machine."""
    grpo, on_cpu = plan["grpo"], plan["recorded"]["device"] == "cpu"
    if not on_cpu and not grpo["full_determinism"]:
        return (
            "the run's device may add in another order each time, so a resume or a replay may differ by rounding; "
            "full_determinism=True makes the trainer's sums exact"
        )
    if grpo["use_vllm"] and (grpo["vllm_mode"] == "server" or not on_cpu):
        return (
            "vLLM's rounding may depend on how it batches requests, so a resumed run may draw other samples, "
            "unless the engine runs with VLLM_BATCH_INVARIANT=1"
        )
    return None


def closes_turns_twice(plan: Plan) -> bool:
    """Before version 4, a turn got a second closer where the template has another one for a reply in the history."""
    return plan["format"] < 4


def table_reader(plan: Plan) -> int:
    """The version of the rules by which the run's data became tasks."""
    return int(plan["env"].get("table_reader", 1))


def has_rows(plan: Plan) -> bool:
    """Whether the run's tasks are a recipe's rows, with or without a server."""
    return plan["env"]["kind"] == "data" or (plan["env"]["kind"] == "server" and "data" in plan["bound"])


def grader_names(plan: Plan) -> list[str]:
    """The rewards that come from the user's own graders. On a server they stand just before that of invalid actions."""
    env = plan["env"]
    return list(env["rewards"][-1 - len(env.get("graders", [])) : -1] if env["kind"] == "server" else env["rewards"])


def groups_of(plan: Plan) -> int:
    """How many groups each batch trains on."""
    return int(plan["grpo"]["generation_batch_size"] // plan["grpo"]["num_generations"])


def refill_of(plan: Plan) -> int:
    return int(plan["bound"].get("sampling.refill", 0))


def rest_of(plan: Plan) -> int:
    return int(plan["bound"].get("sampling.rest", 0))


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Changes:
    return {name: [old.get(name), new.get(name)] for name in {**new, **old} if old.get(name) != new.get(name)}


def parent_digest(plan: Plan) -> str | None:
    return plan["parent"]["seal_sha256"] if "parent" in plan else None


def differing_settings(plans: Sequence[Plan]) -> dict[str, list[Any]]:
    """Each run's value of every setting that shapes training, and that is not the same in all of them."""
    tables = [{"model": plan["model"]["source"], "parent": parent_digest(plan), **plan["bound"]} for plan in plans]
    for table in tables:  # it repeats the settings of sampling, which say more
        del table["model.generation"]
    values = {name: [table.get(name) for table in tables] for name in sorted({name for one in tables for name in one})}
    return {name: own for name, own in values.items() if any(value != own[0] for value in own)}


def shown_setting(value: Any) -> str:
    """A digest is cut to its first characters."""
    return cut(re.sub(r"\b([0-9a-f]{12})[0-9a-f]{52}\b", r"\1…", as_text(value)), 120)


def across_versions(
    old: Mapping[str, Any], new: Mapping[str, Any], defaults: Mapping[str, Sequence[Any]]
) -> dict[str, Any]:
    """`new`, without the differences from `old` that come from another version of TRL, transformers or PEFT alone.

    A setting that a library has added is no difference while it has one of its `defaults`. One that a library has
    dropped is no difference if it was off.
    """
    tables = {name.partition(".")[0] for name in old} & {name.partition(".")[0] for name in defaults}
    lone = {name for name in old.keys() ^ new.keys() if name.partition(".")[0] in tables}
    kept = {name: value for name, value in new.items() if name not in lone or value not in defaults.get(name, ())}
    return kept | {name: old[name] for name in lone - new.keys() if not old[name]}


def is_extension(name: str, old: Any, new: Any) -> bool:
    return name in LENGTH and 0 < old < new


def in_words(changes: Changes) -> str:
    def change(name: str, old: Any, new: Any) -> str:
        was, now = json.dumps(old), json.dumps(new)
        if (parts := split_name(name))[1]:
            return "{} is different in {}".format(*parts)
        if max(len(was), len(now)) > 60 or re.search("[0-9a-f]{64}", was + now):
            return f"{name} is different"
        return f"{name} was {was} and is now {now}"

    named = [change(name, *values) for name, values in list(changes.items())[:_MOST_NAMED]]
    return ", ".join(named) + (f", and {len(changes) - len(named)} more" if len(changes) > len(named) else "")
