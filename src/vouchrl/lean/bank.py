"""Generated statements of rising difficulty, each with a proof. They need only Lean's own library."""

import random
from collections.abc import Callable
from dataclasses import dataclass

INSTRUCTION = "Prove each Lean 4 theorem. Reply with the tactics that replace `sorry`."

EXAMPLES = [
    {"role": role, "content": content}
    for example in [
        ("theorem goal : 7 * 3 = 21 := by sorry", "decide"),
        ("theorem goal (d e : Nat) : d + e + d = 2 * d + e := by sorry", "omega"),
        ("theorem goal (ds : List Nat) : (ds ++ []).length = ds.length := by sorry", "simp"),
    ]
    for role, content in zip(("user", "assistant"), example, strict=True)
]
"""Few-shot examples. Without them a small model writes no valid proof, and so gets no reward to learn from."""

_NAMES = {"train": ["abc", "mnk", "xyz"], "test": ["ijl", "uvw", "rst"]}

Parts = tuple[str, str, list[str]]
"""Definitions, the theorem after its name, and the lines of its proof."""


@dataclass(frozen=True)
class Problem:
    level: int
    statement: str
    proof: str
    """Tactics."""


def _numbers(luck: random.Random, names: list[str]) -> Parts:
    a, b, c = (luck.randrange(2, 60) for _ in range(3))
    claims = [f"{a} * {b} + {c} = {a * b + c}", f"{a * b + c} % {b} = {c % b}", f"{a} + {b} < {a + b + c}"]
    return "", f": {luck.choice([*claims, f'Nat.gcd {a * b} {a * b + a} = {a}'])}", ["decide"]


def _linear(luck: random.Random, names: list[str]) -> Parts:
    (x, y, _), p, q, r = names, luck.randrange(2, 12), luck.randrange(2, 12), luck.randrange(1, 40)
    claims = [
        f": {p} * {x} + {y} + {q} * {x} + {r} = {p + q} * {x} + ({r} + {y})",
        f"(h : {x} + {r} ≤ {y}) : {p} * {x} + {q} < {p} * {y} + {q + 1}",
        f"(h : {x} = {p} * {y} + {r}) : {x} % {p} = {r % p}",
    ]
    return "", f"({x} {y} : Nat) {luck.choice(claims)}", ["omega"]


def _lists(luck: random.Random, names: list[str]) -> Parts:
    (x, y, _), p, q = names, luck.randrange(2, 30), luck.randrange(2, 30)
    claims = [
        (f"({x}s ++ {p} :: {y}s).reverse.length = {y}s.length + 1 + {x}s.length", ["simp", "omega"]),
        (f"({x}s ++ {y}s).map (· * {p} + {q}) = {x}s.map (· * {p} + {q}) ++ {y}s.map (· * {p} + {q})", ["simp"]),
        (f"{p} ∈ {x}s ++ {q} :: {p} :: {y}s", ["simp"]),
    ]
    claim, proof = luck.choice(claims)
    return "", f"({x}s {y}s : List Nat) : {claim}", proof


def _logic(luck: random.Random, names: list[str]) -> Parts:
    (x, y, _), p, q = names, luck.randrange(2, 20), luck.randrange(1, 40)
    claims = [
        (
            f"({x} : Nat) : ∃ {y}, {p} * {x} + {q} < {y} ∧ {y} % {p} = 0",
            [f"refine ⟨{p} * ({x} + {q}), ?_, ?_⟩ <;> omega"],
        ),
        (
            f"(P : Nat → Prop) (h : P {q}) (step : ∀ {x}, P {x} → P ({x} + {p})) : P {q + 2 * p}",
            ["exact step _ (step _ h)"],
        ),
        (
            f"(f : Nat → Nat) (h : ∀ {x}, f {x} + {p} ≤ f ({x} + 1)) : f {q} + {2 * p} ≤ f ({q} + 1 + 1)",
            [f"have := h {q}", f"have := h ({q} + 1)", "omega"],
        ),
    ]
    return ("", *luck.choice(claims))


def _induction(luck: random.Random, names: list[str]) -> Parts:
    (x, _, _), p, q = names, luck.randrange(2, 20), luck.randrange(0, 40)
    step, claim = luck.choice([
        (f"f {x} + {p}", f"f {x} = {p} * {x} + {q}"),
        (f"f {x} + {2 * p} * {x} + {p}", f"f {x} = {p} * {x} * {x} + {q}"),
        (f"{p} * f {x} + 1", f"{x} ≤ f {x}"),
    ])  # fmt: skip
    proof = [f"induction {x} with", "| zero => simp [f]", "| succ _ ih => simp only [f]; grind"]
    return f"def f : Nat → Nat\n  | 0 => {q}\n  | {x} + 1 => {step}\n\n", f"({x} : Nat) : {claim}", proof


LEVELS: list[Callable[[random.Random, list[str]], Parts]] = [_numbers, _linear, _lists, _logic, _induction]


def problem(seed: int, split: str = "train", level: int | None = None) -> Problem:
    """The problem of `seed`. Without a `level`, consecutive seeds take the levels in turn."""
    if split not in _NAMES or level not in (None, *range(len(LEVELS))):
        raise ValueError(f"split must be 'train' or 'test', and level from 0 to {len(LEVELS) - 1}")
    luck, level = random.Random(f"{split} {seed}"), seed % len(LEVELS) if level is None else level
    definitions, theorem, proof = LEVELS[level](luck, list(luck.choice(_NAMES[split])))
    return Problem(level, f"{definitions}theorem goal {theorem} := by sorry\n", "\n".join(proof))


def groups_of_proofs(groups: int, size: int) -> list[tuple[str, str]]:
    """Return (statement, proof file) pairs: `size` distinct proofs for each of the first `groups` problems."""
    pairs = []
    for seed in range(groups):
        posed = problem(seed)
        for sample in range(size):
            tactics = [f"have _h{sample} : {seed} ≤ {seed} := Nat.le.refl", *posed.proof.split("\n")]
            pairs.append(
                (posed.statement, posed.statement.replace(" sorry", "".join(f"\n  {line}" for line in tactics)))
            )
    return pairs
