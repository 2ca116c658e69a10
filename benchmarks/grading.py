"""Grading throughput for one and two workers, in local processes and on Ray. Rounds take turns, to share the noise."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from vouchrl.grading.opening import open_function
from vouchrl.lean import bank
from vouchrl.lean.remote import open_verifier

GRADER = """
def score(completions, **_):
    return [float(sum(range(200_000)) > len(text)) for text in completions]
"""
BATCH = {"prompts": [str(place // 8) for place in range(128)], "completions": ["an answer"] * 128}


def compare(name: str, count: int, arms: dict[str, Callable[[int], object]], rounds: int) -> None:
    seconds = {arm: [] for arm in arms}
    for number in range(rounds + 2):
        for arm in sorted(arms, reverse=bool(number % 2)):
            start = time.perf_counter()
            arms[arm](number)
            seconds[arm] += [time.perf_counter() - start] * (number >= 2)  # the first rounds warm the workers
    local, ray = (statistics.fmean(seconds[arm]) for arm in ("local", "ray"))
    print(f"{name}: {count / local:.1f} a second locally, {count / ray:.1f} on Ray, which costs {ray / local - 1:+.1%}")


def main(address: str, rounds: int) -> None:
    pairs = bank.groups_of_proofs(16 * (rounds + 2), 8)
    places = {"local": None, "ray": address}
    for workers in (1, 2):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (folder / "grader.py").write_text(GRADER)
            arms = {}
            for arm, ray in places.items():
                grader = stack.enter_context(
                    closing(open_function("grader.py:score", folder, workers=workers, ray=ray))
                )
                arms[arm] = lambda _, grader=grader: grader(**BATCH)
            compare(f"a function, {workers} workers", 128, arms, rounds)
        with ExitStack() as stack:
            for arm, ray in places.items():
                verifier = stack.enter_context(open_verifier(ray=ray, workers=workers))
                arms[arm] = lambda number, verifier=verifier: verifier.check_all(pairs[128 * number :][:128])
            compare(f"Lean proofs, {workers} workers", 128, arms, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ray", default=os.environ.get("RAY_ADDRESS"), required="RAY_ADDRESS" not in os.environ)
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    main(options.ray, options.rounds)
