"""Which of transformers' causal model types get the sampler and skipping, each built tiny and held to stock TRL."""

import argparse
import collections
import contextlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
os.environ.update(USE_HUB_KERNELS="NO", TRL_EXPERIMENTAL_SILENCE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

import census
import families

from vouchrl.core.errors import described
from vouchrl.verify import verify

TOLERANCE = 1e-4


def outcome(model_type: str, with_verify: bool) -> dict[str, object]:
    try:
        if not census.stock(model_type).isfinite().all():
            raise ValueError("its gradient is not finite")
    except Exception as error:
        return {"tier": "not trained by stock TRL", "why": described(error)}
    try:
        trainer, gap = census.measured(model_type, model_type)
        found: dict[str, object] = {"has_router_loss": trainer.aux_loss_enabled}
        if trainer.aux_loss_enabled:  # it gives every episode a gradient, so none can be skipped
            trainer, other = census.measured(model_type, model_type := f"{model_type}-2", router_aux_loss_coef=0.0)
            gap = max(gap, other)
    except Exception as error:
        return {"tier": "fails", "why": described(error)}
    paths = trainer.fast_paths
    found |= {"tier": census.tier(trainer) if gap < TOLERANCE else "differs", "gap": gap}
    found |= {"why": paths.sampler.reason or paths.skipping.reason or paths.packed_loss.reason}
    if paths.sampler.enabled:
        found |= {"sampler": trainer.path_choice.sampler.__name__, "comparable": trainer.path_choice.comparable}
    if with_verify:
        result = verify(model_type, full=True)
        found |= {"verify": result["verdict"], "findings": result["problems"] + result["undecided"]}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=families.TYPES)
    parser.add_argument("--verify", action="store_true", help="also run `verify --full` on each run")
    options, counts = parser.parse_args(), collections.Counter[str]()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["VOUCHRL_KEY"] = str(Path("signing.key").absolute())
        for model_type in options.types:
            with contextlib.redirect_stdout(io.StringIO()):
                found = outcome(model_type, options.verify)
            counts[f"{found['tier']}{', with its router loss off' * bool(found.get('has_router_loss'))}"] += 1
            print(json.dumps({"type": model_type, **found}), flush=True)
    print(json.dumps(dict(sorted(counts.items()))))


if __name__ == "__main__":
    main()
