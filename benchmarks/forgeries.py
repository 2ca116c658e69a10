"""The smallest forgeries that `verify --full` catches in each precision, on the tests' tiny model."""

import argparse
import contextlib
import functools
import logging
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

SHARES = [1e-5, 1e-4, 1e-3, 0.01, 0.04, 0.1, 0.2, 0.5, 1.0]
TWENTY_STEPS = {"max_steps": 20, "save_steps": 20, "lr_scheduler_type": "constant", "learning_rate": 1e-4}


def verdict_of(lie: Callable[[], Any]) -> dict[str, Any]:
    from vouchrl.verify import verify

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        lie()
        return verify("run", full=True)


def smallest(lie: Callable[[float], Any]) -> str:
    """The least share from which on every one tried fails, and likewise that none passes."""
    failed = not_passed = None
    for share in reversed(SHARES):
        verdict = verdict_of(functools.partial(lie, share))["verdict"]
        if verdict == "pass":
            break
        failed, not_passed = share if verdict == "fail" and failed == not_passed else failed, share
    return f"fails from {failed}, does not pass from {not_passed}"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    import liars

    logging.disable(logging.WARNING)
    for name, precision in {"float32": {}, **{f"bf16 {kind}": own for kind, own in liars.BF16.items()}}.items():
        settings = TWENTY_STEPS | precision | {"adapter": {"init_lora_weights": True}}
        for what, steps in [("every step", range(99)), ("one step", [11])]:
            lie = functools.partial(liars.foreign_gradient, steps=steps, **settings)
            print(f"{name}, another gradient at {what}: {smallest(lie)}", flush=True)
        result = verdict_of(functools.partial(liars.one_token_written_in, **settings))
        print(f"{name}, one token written in: {result['verdict']}, tolerance {result['unseen']['samples']:.1e}")


if __name__ == "__main__":
    main()
