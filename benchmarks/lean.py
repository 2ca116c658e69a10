"""Strict checking beside the warm community REPL doing compile-only, on the same proofs and cores."""

import argparse
import json
import os
import random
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


def step(luck: random.Random, name: str, is_wrong: bool) -> str:
    """One `have`. A wrong one claims something false, or cites a lemma that does not exist."""
    p, q, r = (luck.randrange(2, 40) for _ in range(3))
    off, lemma = (1, "Nat.mul_le_left_mul") if is_wrong else (0, "Nat.mul_le_mul_left")
    claim, proof = luck.choice([
        (f"{p} * a + {q + off * 1000} ≤ {p} * b + {q + r}", "by omega"),
        (f"({p} * c + {q}) % {p} = {q % p + off}", "by omega"),
        (f"(xs ++ [{p}, {q}]).length = xs.length + {2 + off}", "by simp"),
        (f"(xs.map (· + {p})).reverse.length + {q} = {q + off} + xs.length", "by\n    simp\n    omega"),
        (f"(a + {p}) * (b + {q}) = a * b + {q} * a + {p} * b + {p * q + off}", "by grind"),
        (f"{p} * {q} + {r} = {p * q + r + off}", "by decide"),
        (f"{p} * a ≤ {p} * b", f"{lemma} {p} (Nat.le_of_lt h)"),
    ])  # fmt: skip
    return f"  have {name} : {claim} := {proof}\n"


def rollouts(seed: int, groups: int, most_shared: int = 0, distinct: int = 16) -> Pairs:
    """Groups of 16 proofs of 7 to 11 steps, of which three in four are wrong at a random step.

    Each proof takes up to `most_shared` first steps from its group, and draws the rest itself.
    """
    luck, pairs = random.Random(seed), []
    for group in range(groups):
        p, q = luck.randrange(2, 40), luck.randrange(2, 40)
        claim = f"{p} * a + c + {q} < {p} * b + c + {q + 1}"
        opening = f"theorem goal_{seed}_{group} (a b c : Nat) (xs : List Nat) (h : a < b) : {claim} := by\n"
        common, proofs = [step(luck, f"h{place}", False) for place in range(most_shared)], []
        for sample in range(distinct):
            size, shared = luck.randint(7, 11), luck.randint(0, most_shared)
            wrong = luck.randrange(size) if sample % 4 else None
            steps = [
                common[place] if place < shared and place != wrong else step(luck, f"h{place}", place == wrong)
                for place in range(size - 1)
            ]
            proofs.append(opening + "".join(steps) + ("  exact h\n" if wrong == size - 1 else "  omega\n"))
        proofs *= 16 // distinct
        luck.shuffle(proofs)
        pairs += [(f"{opening}  sorry\n", proof) for proof in proofs]
    return pairs


def rates(verifier: Verifier, repls: list[Repl], pairs: Pairs, right: float) -> tuple[float, float]:
    """Proofs a second: the REPL's, and ours. Both have to accept the same proofs, which are the share `right`."""

    def share(number: int) -> list[int]:
        return [place for place in range(number, len(pairs), len(repls)) if repls[number].accepts(pairs[place][1])]

    began = time.perf_counter()
    with ThreadPoolExecutor(len(repls)) as pool:
        theirs = sorted(place for places in pool.map(share, range(len(repls))) for place in places)
    middle = time.perf_counter()
    ours = [place for place, verdict in enumerate(verifier.check_all(pairs)) if verdict.outcome == "accepted"]
    if ours != theirs or len(ours) != right * len(pairs):
        raise SystemExit(f"of {len(pairs)} proofs the REPL accepts {len(theirs)}, and vouchrl {len(ours)}")
    return len(pairs) / (middle - began), len(pairs) / (time.perf_counter() - middle)


def report(name: str, rounds: list[tuple[float, float]]) -> None:
    theirs, ours = (statistics.harmonic_mean(side) for side in zip(*rounds, strict=True))
    print(f"{name}: REPL {theirs:.1f}, vouchrl {ours:.1f} proofs a second, {ours / theirs:.2f}x", flush=True)


def mostly_wrong(verifier: Verifier, repls: list[Repl], header: str) -> None:
    shapes = {
        "no steps in common": {},
        "up to five first steps in common": {"most_shared": 5},
        "each twice": {"distinct": 8},
    }
    for number, (name, shape) in enumerate(shapes.items()):
        batches = [[(header + s, header + p) for s, p in rollouts(4 * number + n, 4, **shape)] for n in range(4)]
        _warming, *rounds = (rates(verifier, repls, pairs, 0.25) for pairs in batches)
        report(f"mostly wrong, {name}", rounds)


def speed(options: argparse.Namespace) -> None:
    header = "".join(f"import {module}\n" for module in options.imports)
    with Verifier(workers=options.workers) as verifier, ExitStack() as stack:
        repls = [Repl(options.repl, verifier, header, stack) for _ in range(verifier.workers)]
        mostly_wrong(verifier, repls, header)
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
            thirds = [kept[len(kept) * n // 24 * 8 : len(kept) * (n + 1) // 24 * 8] for n in range(3)]
            report(name, [rates(verifier, repls, third, 1) for third in thirds])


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
