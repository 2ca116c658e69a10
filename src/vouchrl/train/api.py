"""What the commands do, as functions. Each returns what its command prints with `--json`."""

import math
import os
from pathlib import Path
from typing import Any

from vouchrl.core.distributed_map import launched_rank
from vouchrl.core.errors import InputError
from vouchrl.core.extras import require_extras
from vouchrl.core.tables import read_table
from vouchrl.core.text import StrPath
from vouchrl.evidence.files import LOCK, require_folder_for
from vouchrl.evidence.record import require_signing
from vouchrl.runs.adoption import is_stock, named_checkpoint
from vouchrl.runs.parents import parent_seal, require_steps_after
from vouchrl.runs.writer import is_run
from vouchrl.train.compat import require_supported
from vouchrl.train.recipe.schema import Overrides, Probe, Recipe, Urls, read_recipe

DEMO_RECIPE = Path(__file__).with_name("demo.toml")
MOST_SAMPLES = 4096


def _read(
    path: StrPath, overrides: Overrides, gym_url: Urls | None, encoding: str | None, sdk_python: StrPath | None
) -> tuple[Recipe, Path]:
    """The recipe and its folder. It is read before torch is imported, so that a slip is reported at once."""
    if (python := sdk_python and os.fspath(sdk_python)) and "/" in python:  # not resolved: a venv's Python is a link
        python = str(Path(python).expanduser().absolute())
    recipe = read_recipe(Path(path), overrides, gym_url, encoding, python or None)
    for key in ("deepspeed", "fsdp_config"):  # so that a run is bound to what they say, and not to where they are
        if isinstance(name := recipe.grpo.get(key), str) and not name.lstrip().startswith("{"):
            [recipe.grpo[key]] = read_table(Path(path).parent / name)[:1]
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if recipe.env.name is not None and recipe.env.python is None and gym_url is None:
        require_extras("train", "serve")
    require_supported()
    return recipe, Path(path).absolute().parent


def plan(
    recipe: StrPath,
    gym_url: Urls | None = None,
    *,
    out: StrPath | None = None,
    set: Overrides = (),
    encoding: str | None = None,
    sdk_python: StrPath | None = None,
) -> dict[str, Any]:
    """Check a recipe and resolve its settings, without loading weights or writing anything."""
    return run(recipe, gym_url, out=out, set=set, encoding=encoding, dry_run=True, sdk_python=sdk_python)


def run(
    recipe: StrPath,
    gym_url: Urls | None = None,
    *,
    out: StrPath | None = None,
    set: Overrides = (),
    encoding: str | None = None,
    dry_run: bool = False,
    checkpoint_interval: int | None = None,
    stop_after_step: int | None = None,
    resume_from_checkpoint: StrPath | None = None,
    extend: bool = False,
    no_audit: bool = False,
    probe: bool = False,
    sign: str | None = None,
    start_from: StrPath | None = None,
    sdk_python: StrPath | None = None,
) -> dict[str, Any]:
    """Train as the recipe says, going on from the newest valid checkpoint if `out` holds this run already."""
    for name, value in [("--checkpoint-interval", checkpoint_interval), ("--stop-after-step", stop_after_step)]:
        if value is not None and value < 1:
            raise InputError(f"{name} must be at least 1")
    if start_from is not None and resume_from_checkpoint is not None:
        raise InputError("--start-from begins a new run, so it does not go with --resume-from-checkpoint")
    settings, folder = _read(recipe, set, gym_url, encoding, sdk_python)
    if probe and settings.probe is None:
        settings = settings.model_copy(update={"probe": Probe()})
    if checkpoint_interval is not None:
        settings.grpo.update(save_strategy="steps", save_steps=checkpoint_interval)
    if out is None and isinstance(named := settings.grpo.get("output_dir"), str):
        out = folder / named
    elif out is None and resume_from_checkpoint is not None and Path(resume_from_checkpoint).is_dir():
        given = Path(resume_from_checkpoint).absolute()
        out = None if is_stock(given) else given.parent
    if out is None:
        out = Path("runs", Path(recipe).stem + (f"-from-{Path(start_from).resolve().name}" if start_from else ""))
    out = Path(out)
    if out.name in ("", ".."):  # the audit and the probe go beside it, under its name
        out = out.resolve()
    checkpoint = None if resume_from_checkpoint is None else named_checkpoint(out, resume_from_checkpoint)
    if start_from is not None and not launched_rank() and (parent := parent_seal(out, start_from)) is not None:
        require_steps_after(parent, steps if isinstance(steps := settings.grpo.get("max_steps"), int) else 0)
    if not dry_run:
        if checkpoint is None or checkpoint.parent.resolve() != out.resolve():
            _require_free(out)
        require_signing(sign)
    from vouchrl.train import ranks
    from vouchrl.train.recipe import launch, planning

    with (
        ranks.lost_ranks_as_faults(),
        planning.prepared(settings, folder, out, gym_url, training=True, checkpoint=checkpoint) as setup,
    ):
        if dry_run:
            return setup.plan()
        options = {"stop_after_step": stop_after_step, "extend": extend, "sign": sign, "start_from": start_from}
        return launch.train(setup, checkpoint, no_audit, **options)


def _require_free(out: Path) -> None:
    require_folder_for(out / LOCK)
    if out.exists() and not is_run(out) and any(path.name != LOCK for path in out.iterdir()):
        raise InputError(f"{out} already holds other work; choose another --out")


def evaluate(
    recipe: StrPath,
    gym_url: Urls | None = None,
    *,
    model: StrPath | None = None,
    set: Overrides = (),
    encoding: str | None = None,
    samples: int | None = None,
    solved_at: float | None = None,
    sdk_python: StrPath | None = None,
) -> dict[str, Any]:
    """Score a model on the recipe's held-out tasks: the recipe's own, or a folder, a run or a Hub name.

    With `samples`, it also gives pass@k, where a reward of at least `solved_at` solves a task.
    """
    settings, folder = _read(recipe, set, gym_url, encoding, sdk_python)
    samples = settings.grpo.get("num_generations_eval") if samples is None else samples
    if samples is not None and not (isinstance(samples, int) and 1 <= samples <= MOST_SAMPLES):
        raise InputError(f"--samples and grpo.num_generations_eval take a whole number from 1 to {MOST_SAMPLES}")
    if solved_at is not None and (samples is None or not math.isfinite(solved_at)):
        raise InputError("--solved-at takes a finite reward, and goes with --samples")
    from vouchrl.train import ranks
    from vouchrl.train.recipe import launch

    if model is not None:
        name = str(Path(model).absolute()) if Path(model).exists() else os.fspath(model)
        settings = settings.model_copy(update={"model": name, "revision": None})
    with ranks.lost_ranks_as_faults():
        return launch.evaluate(settings, folder, gym_url, samples, solved_at)
