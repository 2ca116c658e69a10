"""Strict checking beside the warm community REPL doing compile-only, on the same proofs and cores."""

import argparse
import json
import os
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from vouchrl.lean import Verifier, bank, known_good

Pairs = list[tuple[str, str]]


class Repl:
    """It imports once, and checks each proof on top of that environment, as pools of it do."""

    def __init__(self, program: Path, verifier: Verifier, header: str, stack: ExitStack) -> None:
        variables = {**os.environ, "LEAN_SYSROOT": str(verifier.toolchain.root)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = stack.enter_context(subprocess.Popen([program], env=variables, **pipes))
        self._header, self._base = header, self._ask({"cmd": header})["env"]

    def _ask(self, request: dict[str, object]) -> dict:
        self._process.stdin.write(json.dumps(request, ensure_ascii=False) + "\n\n")
        self._process.stdin.flush()
        return json.loads("".join(iter(self._process.stdout.readline, "\n")))

    def accepts(self, code: str) -> bool:
        answer = self._ask({"cmd": code.removeprefix(self._header), "env": self._base})
        return "env" in answer and not any(message["severity"] == "error" for message in answer.get("messages", []))


def rates(verifier: Verifier, repls: list[Repl], pairs: Pairs) -> tuple[float, float]:
    """Proofs a second: the REPL's, and ours."""

    def share(number: int) -> int:
        return sum(repls[number].accepts(code) for _, code in pairs[number :: len(repls)])

    began = time.perf_counter()
    with ThreadPoolExecutor(len(repls)) as pool:
        theirs = sum(pool.map(share, range(len(repls))))
    middle = time.perf_counter()
    ours = sum(verdict.outcome == "accepted" for verdict in verifier.check_all(pairs))
    if not ours == theirs == len(pairs):
        raise SystemExit(f"of {len(pairs)} proofs the REPL accepts {theirs}, and vouchrl {ours}")
    return len(pairs) / (middle - began), len(pairs) / (time.perf_counter() - middle)


def speed(options: argparse.Namespace) -> None:
    header = "".join(f"import {module}\n" for module in options.imports)
    with Verifier(workers=options.workers) as verifier, ExitStack() as stack:
        repls = [Repl(options.repl, verifier, header, stack) for _ in range(verifier.workers)]
        cases = known_good.harvested(verifier.toolchain, 200)
        library = [(case.columns["statement"], case.completion) for case in cases]
        work = {
            "generated, groups of eight": bank.groups_of_proofs(60, 8),
            "generated, distinct statements": bank.groups_of_proofs(360, 1),
            "library, groups of eight": [
                (statement, proof.replace("\n", f" -- {sample}\n", 1))
                for statement, proof in library[:75]
                for sample in range(8)
            ],
            "library, distinct statements": library,
        }
        for name, pairs in work.items():
            # The REPL picks the proofs that compile, which also warms it.
            usable = {statement: None for statement, _ in pairs}
            usable = {s: repls[n % len(repls)].accepts(header + dict(pairs)[s]) for n, s in enumerate(usable)}
            kept = [(header + statement, header + proof) for statement, proof in pairs if usable[statement]]
            verifier.check_all([(f"{statement}-- warm\n", proof) for statement, proof in dict(kept).items()])
            rounds = [
                rates(verifier, repls, kept[len(kept) * n // 24 * 8 : len(kept) * (n + 1) // 24 * 8]) for n in range(3)
            ]
            theirs, ours = (statistics.harmonic_mean(side) for side in zip(*rounds, strict=True))
            print(f"{name}: REPL {theirs:.1f}, vouchrl {ours:.1f} proofs a second, {ours / theirs:.2f}x", flush=True)


def memory(proofs: int) -> None:
    """Of the worker and its forks. What files back is left out, since the kernel takes that away as it likes."""
    pairs, sizes = bank.groups_of_proofs(proofs // 4, 4), []
    with Verifier(workers=1) as verifier:
        for first in range(0, len(pairs), len(pairs) // 5):
            verifier.check_all(pairs[first : first + len(pairs) // 5])
            [worker] = [worker.process for worker in verifier.live_workers()]
            figures = [process.memory_info() for process in [worker, *worker.children()]]
            sizes.append(sum(own.rss - own.shared for own in figures) / 2**20)
    print("MiB after each fifth:", ", ".join(f"{size:.0f}" for size in sizes), f"({sizes[-1] / sizes[0]:.2f}x)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repl", type=Path, help="the program that `lake build` makes in leanprover-community/repl")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--imports", nargs="*", default=["Std"])
    parser.add_argument("--memory", type=int, metavar="PROOFS", help="watch one worker's memory over this many proofs")
    options = parser.parse_args()
    if options.repl:
        speed(options)
    if options.memory:
        memory(options.memory)
