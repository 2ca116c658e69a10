"""Whether the models that a run ships, loaded as people load them, are those that were sealed and replayed."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from vouchrl.core.errors import described
from vouchrl.evidence.claims import Claims
from vouchrl.evidence.record import Record, read_record
from vouchrl.runs import layout
from vouchrl.runs.checkpoints import as_sealed
from vouchrl.runs.model_files import READ_BY_LOADERS, differing_keys, saved_models
from vouchrl.runs.plans import Plan
from vouchrl.train import run_weights
from vouchrl.train.digests import frozen_digest, trained_digest
from vouchrl.train.models import bare
from vouchrl.train.plans import config_settings
from vouchrl.verify.start import is_cast_of, why_weights_may_differ


class ShippedCheck:
    """`base` is where the reader says that the named model is."""

    def __init__(self, record: Record, plan: Plan, base: str | None, claims: Claims) -> None:
        self._record, self._plan, self._base, self._claims = record, plan, base, claims
        self._run, self._claim = record.path.parent, claims["model"]

    def run(self, is_last_replayed: bool, replayed: Collection[str], is_exact: bool) -> Any:
        """Returns the newest checkpoint's model, if it loads.

        `replayed` has the digest of the weights after each step that was replayed, if a script saved any model.
        `is_exact` says that all steps were, and that they repeated bit for bit.
        """
        plan, claim, run = self._plan, self._claim, self._run
        if not (steps := layout.checkpoint_steps(run)):
            claim.cannot("the run has no checkpoint")
            return None
        sealed = [read_record(layout.kept_seal(run, step)).predicate["weights_sha256"] for step in steps]
        newest, excuse = run / layout.checkpoint_name(steps[-1]), why_weights_may_differ(plan)
        try:
            with as_sealed(newest) as folder:
                model = run_weights.load_weights(plan, folder, self._base)
            self._check_moved_base(newest, model)
            for name in saved_models(self._record):
                self._check_saved(name, newest, model, {*sealed, *replayed, plan["model"]["start_sha256"]}, is_exact)
        except Exception as error:  # a model that is absent or damaged shows as whatever its loader raises
            fault = f"a model of the run does not load ({described(error)})"
            (claim.problem if self._claims["start"].status == "holds" else claim.cannot)(fault)
            return None
        is_frozen = plan["lora"] is not None or frozen_digest(model) == plan["bound"]["model.frozen"]
        how = f"{newest.name} loads as the weights that were sealed"
        if trained_digest(model) != sealed[-1] or not is_frozen:
            fault = f"{newest.name} does not load as the weights that its seal names"
            claim.cannot(f"{fault}, but {excuse}") if excuse else claim.problem(fault)
        elif self._claims["updates"].status != "holds":
            claim.cannot(f"{how}, but its updates are not shown to hold")
        elif is_last_replayed:
            claim.holds(f"{how}, with the settings files of the start")
        else:
            claim.holds_in_part(f"{how}, but its span was not among those drawn")
        return model

    def _check_moved_base(self, newest: Path, model: Any) -> None:
        """After a resume an adapter may name its base model in another place, and people then load that one."""
        if self._plan["lora"] is None:
            return
        source = json.loads((newest / "adapter_config.json").read_bytes())["base_model_name_or_path"]
        if not source or source == self._plan["model"]["source"]:
            return
        try:
            other = run_weights.load_base(self._plan, source)
        except Exception as error:
            self._claim.cannot(f"{newest.name} names another base model than the plan ({described(error)})")
            return
        named = run_weights.load_base(self._plan, self._base)
        if (trained_digest(other), config_settings(other.config)) != (
            trained_digest(named),
            config_settings(bare(model).config),
        ):
            self._claim.problem(f"{newest.name} names the base model {source}, which is not the run's")

    def _check_saved(self, name: str, newest: Path, final: Any, known: set[str], is_exact: bool) -> None:
        folder, plan, claim = self._run / name, self._plan, self._claim
        where = "the run's folder" if name == "." else f"{name}/"
        if (folder / "adapter_config.json").is_file() != (plan["lora"] is not None):
            claim.cannot(f"the script saved another kind of model in {where}, such as a merged one")
            return
        for file in sorted(path.name for path in folder.iterdir() if READ_BY_LOADERS.fullmatch(path.name)):
            if not (newest / file).exists():
                claim.problem(f"{where} has {file}, and {newest.name} has not")
            elif "model." not in file and (keys := set(differing_keys(newest / file, folder / file)) - {"dtype"}):
                # Scripts do set how their model generates, and what its tokenizer does, before they save it.
                refute = claim.problem if file in ("config.json", "adapter_config.json") else claim.cannot
                refute(f"{file} in {where} differs from that of {newest.name} in {min(keys)}")
        if claim.problems:
            return
        model, weights = run_weights.load_weights(plan, folder, self._base), final.state_dict()
        if trained_digest(model) in known and frozen_digest(model) == plan["bound"]["model.frozen"]:
            return
        if not all(is_cast_of(weight, weights.get(key)) for key, weight in model.state_dict().items()):
            is_last = trained_digest(model) == self._record.predicate["weights_sha256"]
            may_be_honest = not is_exact and (name != "." or is_last)
            fault = f"the model that the script saved in {where} is that of no"
            claim.cannot(f"{fault} checkpoint") if may_be_honest else claim.problem(f"{fault} step")
