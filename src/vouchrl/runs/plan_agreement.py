"""Whether a plan says one thing. It has some facts in several places, and others follow from the run's files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vouchrl.core.errors import one_line
from vouchrl.core.secrets import BLANK
from vouchrl.evidence.canonical import digest
from vouchrl.evidence.record import Record
from vouchrl.runs import layout
from vouchrl.runs.plans import FREE_OF_ADAPTER, MOST_ROUNDS, Plan, grader_names, has_own_rollout, has_rows, split_name
from vouchrl.runs.task_binding import source_texts

Fact = tuple[str, Any, Any]
"""A name, the value that the plan has for it, and the value that the rest of the run gives."""

_DTYPES = ("bfloat16", "float16", "float32", "float64")
_JOBS = {"advantages", "rewards", "samples", "sampling", "tasks", "text", "updates"}
_SAMPLING = {
    "max_new_tokens": "max_completion_length",
    **{name: name for name in ("min_p", "repetition_penalty", "temperature", "top_k", "top_p")},
}


def disagreements(record: Record, plan: Plan) -> Iterator[str]:
    facts = [_settings(plan), _flags(plan), _environment(plan), _graders(record.path.parent, plan)]
    for name, stated, derived in (fact for part in facts for fact in part):
        if stated != derived:
            values = [one_line(repr(value), 70) for value in (stated, derived)]
            yield f"the plan has {values[0]} for {one_line(name, 80)}, but the rest of the run gives {values[1]}"


def _table(plan: Plan, prefix: str) -> dict[str, Any]:
    both = [*plan["recorded"].items(), *plan["bound"].items()]
    return {name.removeprefix(prefix): value for name, value in both if name.startswith(prefix)}


def _settings(plan: Plan) -> Iterator[Fact]:
    grpo, bound = plan["grpo"], plan["bound"]
    yield "the settings that are both bound and free", [], sorted(bound.keys() & plan["recorded"].keys())
    adapter = {name: value for name, value in (plan["lora"] or {}).items() if name not in FREE_OF_ADAPTER}
    for table, own in [("grpo", grpo), ("lora", adapter)]:
        other = _table(plan, f"{table}.")
        for name in sorted(own.keys() | other.keys()):
            yield f"{table}.{name}", own.get(name, "nothing"), other.get(name, "nothing")
    size = grpo["per_device_train_batch_size"] * grpo["steps_per_generation"] * bound["world_size"]
    yield "grpo.generation_batch_size", grpo["generation_batch_size"], size
    yield "model.source", plan["model"]["source"], plan["recorded"]["model.source"]
    if bound["model.start"] is not None or plan["lora"] is None:
        yield "model.start", bound["model.start"], plan["model"]["start_sha256"]
    facts = plan["model"]
    yield "model.dtype", facts["dtype"], facts["dtype"] if facts["dtype"] in _DTYPES else "a type of float"
    if any(name.startswith(f"{layout.START}/") for name in plan["files"]):
        yield (
            "model.has_ref_adapter",
            facts["has_ref_adapter"],
            f"{layout.START}/ref/adapter_config.json" in plan["files"],
        )
    yield (
        ("model.not_trained", facts["not_trained"], [])
        if plan["lora"]
        else ("model.adapter", facts.get("adapter"), None)
    )
    if not isinstance(facts.get("adapter"), str):
        yield "model.adapter", facts.get("adapter"), None
    if not grpo["beta"] or plan["lora"] is not None:
        yield "model.reference", bound["model.reference"], None


def sampling_overrides(plan: Plan) -> dict[str, Any]:
    """The generation settings that the run began with, where they are not those that its `grpo` settings give."""
    grpo, used = plan["grpo"], plan["bound"]["model.generation"]
    if grpo["use_vllm"] or grpo["use_transformers_continuous_batching"]:
        return {}
    given = {"do_sample": True, **{name: grpo[setting] for name, setting in _SAMPLING.items()}}
    given |= {name: value for name, value in (grpo["generation_kwargs"] or {}).items() if name in {*used, *given}}
    return {name: used.get(name) for name, value in given.items() if value not in (None, used.get(name))}


def _flags(plan: Plan) -> Iterator[Fact]:
    """The flags that say what cannot be checked have to follow from something else in the run."""
    paths, is_script = plan["fast_paths"], plan["env"]["kind"] == "script"
    for name, path in paths.items():
        yield f"fast_paths.{name}.on", path["on"], path["reason"] is None and f"fast_paths.{name}" not in plan["bound"]
    yield "own_sampler", plan["own_sampler"], paths["sampler"]["on"] and "rollout_func" not in plan["bound"]
    if "overrides" in plan or not is_script:
        overrides = plan.get("overrides", {})
        yield "the jobs in overrides", sorted(overrides), sorted(overrides.keys() & _JOBS)
        yield "overrides.sampling", overrides.get("sampling", []), sorted(sampling_overrides(plan))
        for name in ("advantages", "rewards"):
            yield f"own_{name}", plan.get(f"own_{name}", False), name in overrides
    if plan["bound"]["optimizer"] is not None:
        yield "whether replay is ruled out", bool(plan["against_replay"]), True
    if not is_script:  # a recipe has no code of its own to change these with
        yield "overrides", plan.get("overrides", {}), {}
        yield "optimizer", plan["bound"]["optimizer"], None


def _environment(plan: Plan) -> Iterator[Fact]:
    env, kind = plan["env"], plan["env"]["kind"]
    shown = env | env.get("identity", {})
    for name, value in _table(plan, "env.").items():
        yield f"env.{name}", shown.get(name, "nothing"), value
    derived = "server" if "env.schema" in plan["bound"] else "data" if "eval_data" in plan["bound"] else "script"
    yield "env.kind", kind, derived
    for name, applies in [("sampling.refill", kind != "script"), ("sampling.rest", has_rows(plan))]:
        value = plan["bound"].get(name)
        yield name, value, value if applies and value in range(1, MOST_ROUNDS + 1) else None
    if kind == "script":
        yield "env.single_turn", env["single_turn"], not has_own_rollout(plan)
    elif kind == "server":
        if not has_rows(plan):
            yield "env.held_out_tasks", env["held_out_tasks"], env["eval_episodes"]
            yield "env.training_tasks", env["training_tasks"], None
        yield "env.protocol", env.get("protocol", "openenv"), plan["bound"].get("env.protocol", "openenv")
        yield "env.rules_version", env.get("rules_version"), plan["bound"].get("env.rules_version")
        own = len(env["identity"].get("components", [])) + len(env.get("graders", []))
        yield "env.rewards", env["rewards"], ["env", *env["rewards"][1:][:own], "invalid_actions"]


def _graders(run: Path, plan: Plan) -> Iterator[Fact]:
    env, bound, own = plan["env"], plan["bound"], grader_names(plan)
    graders = env.get("graders", []) if env["kind"] == "server" else env["graders"]
    names = {split_name(name)[0].removeprefix("reward.") for name in bound if name.startswith("reward.")}
    yield "env.rewards", sorted(split_name(name)[0] for name in own), sorted(names)
    yield "the number of graders", len(graders), len(own)
    for number, (name, grader) in enumerate(zip(own, graders, strict=False)):
        folder = f"{layout.INPUTS}/reward-{number}/"
        files = {file: str(run / file) for file in plan["files"] if file.startswith(folder)}
        if env["kind"] == "script":
            yield (
                f"the grader {name}",
                grader,
                {"file": f"reward-{number}/grader.py" if files else None, "name": "grader"},
            )
            continue
        spec = env["reward"] if isinstance(env["reward"], str) else env["reward"][number]
        if ":" not in spec and not spec.endswith(".py"):
            yield f"the kind of the grader {name}", sorted(grader), ["model"]
            yield "the name of a reward model", name.startswith(Path(spec).name), True
            continue
        yield f"the reward model {name}", "model" in grader, False
        source, _, function = spec.rpartition(":")
        yield f"the function of the grader {name}", grader["name"], function
        yield "the name of a grader", name.removesuffix(name.removeprefix(function)), function
        if "module" in grader:
            yield f"the module of the grader {name}", grader["module"], source
            continue
        yield f"the file of the grader {name}", grader["file"], f"reward-{number}/{Path(source).name}"
        texts = source_texts(files)
        if not any(BLANK in text for text in texts.values()):
            yield f"whether keys were left out of the grader {name}", grader["scrubbed"], False
            yield f"reward.{name}", bound[f"reward.{name}"], digest(sorted(texts.values()))
