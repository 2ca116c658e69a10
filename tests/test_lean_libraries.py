"""The verifier with libraries that run a candidate's code and keep state, as Aesop and Mathlib do."""

import json
import os
import random
from pathlib import Path

import pytest
from recipes import vouchrl
from test_lean import TRUE, pytestmark  # noqa: F401

from vouchrl.lean import Verifier, toolchain

LIBRARY = """
import Lean
open Lean Elab Tactic

initialize count : IO.Ref Nat ← IO.mkRef 0

unsafe def bumpNow (n : Nat) : Bool := unsafeBaseIO do count.modify (· + n); return (← count.get) > 0
/-- It has a harmless type, and changes the process. -/
@[implemented_by bumpNow] opaque bump (n : Nat) : Bool

elab "if_untouched" : tactic => do
  if (← count.get) == 0 then evalTactic (← `(tactic| decide)) else throwError "touched"

/-- Fails from the second time that it runs in a process. -/
elab "once" : tactic => do
  if (← count.modifyGet fun n => (n, n + 1)) > 0 then throwError "ran again"

def Rule := Nat → TacticM Unit
elab "follow " name:ident : tactic => do (← unsafe evalConst Rule name.getId) 0

elab "computed% " term:term : term => do
  unsafe Meta.evalExpr Expr (mkConst ``Expr) (← Meta.mkAppM ``toExpr #[← Term.elabTermAndSynthesize term none])

structure Settings where
  depth : Nat := 1
  finisher : TacticM Unit := do evalTactic (← `(tactic| decide))
elab "finish " settings:term : tactic => do
  (← unsafe Term.evalTerm Settings (mkConst ``Settings) settings).finisher
"""
POSED, PROVE = f"import Mine\n{TRUE}", "theorem t : 1 + 1 = 2 := by "


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    (folder / "lakefile.toml").write_text('name = "mine"\ndefaultTargets = ["Mine"]\n[[lean_lib]]\nname = "Mine"\n')
    (folder / "Mine.lean").write_text(LIBRARY)
    toolchain.output_of([toolchain.lake(), "build"], folder)
    return folder


@pytest.fixture(scope="module")
def verifier(project):
    with Verifier(project, workers=1) as shared:
        yield shared


@pytest.mark.parametrize(
    "code",
    [
        f"def mine : Rule := fun _ => pure ()\n{PROVE}follow mine; decide",
        f"def Box := (Rule, 1)\ndef mine : Box.1 := fun _ => pure ()\n{PROVE}follow mine; decide",
        f"{PROVE}exact (rfl : 1 + 1 = computed% (1 + 1))",
        f"{PROVE}first | exact (rfl : 1 + 1 = computed% (1 + 1)) | decide",
        f"{PROVE}(finish {{ finisher := pure () }}); decide",
        f"{PROVE}(finish (let s : Settings := {{ finisher := pure () }}; {{ s with depth := 2 }})); decide",
    ],
)
def test_a_metaprogram_is_known_by_its_type(verifier, code):
    assert verifier.check(POSED, code, gate=False).outcome == "accepted"
    assert verifier.check(POSED, code).reasons == ["metaprogram"]


@pytest.mark.parametrize("settings", ["{}", "{ depth := 3 }"])
def test_options_that_leave_code_at_its_default_pass(verifier, settings):
    assert verifier.check(POSED, f"finish {settings}").outcome == "accepted"


def test_a_docstring_runs_nothing_even_where_the_statement_turns_verso_on(verifier):
    header = "import Mine\nset_option doc.verso true\n"
    for docstring, reasons in [("Plain.", []), ("{lean}`by_elab pure (Lean.mkNatLit 1)`", ["metaprogram"])]:
        assert verifier.check(header + TRUE, f"{header}/-- {docstring} -/\n{PROVE}decide").reasons == reasons


@pytest.mark.parametrize(
    "spoiler",
    [
        f"#guard bump 1\n{PROVE}if_untouched",
        f"{PROVE}\n  have : bump 2 = true := by native_decide\n  if_untouched",
        f"def probe := bump 3\n{PROVE}\n  have : Lean.reduceBool probe = true := rfl\n  if_untouched",
    ],
)
def test_no_candidate_can_change_the_verdict_on_the_next(verifier, spoiler):
    assert "touched" in verifier.check(POSED, spoiler).explanation
    assert verifier.check(POSED, f"have : {len(spoiler)} > 0 := by decide\nif_untouched").outcome == "accepted"


def test_a_refused_step_is_not_shared_with_the_next_proof(verifier):
    start = "first | have := computed% (7 : Nat) | skip\n"
    assert [verifier.check(POSED, start + end).reasons for end in ("decide", "rfl")] == [["metaprogram"]] * 2


def test_common_first_steps_and_identical_proofs_run_once(project):
    with Verifier(project, workers=1) as own:
        proofs = ["once\nexact nope", "-- the same start\nonce\ndecide", "skip\nonce\ndecide"]
        assert [own.check(POSED, proof).explanation[-9:] for proof in proofs] == ["er `nope`", "", "ran again"]
        own.live_workers()[0].process.children()[-1].kill()
        assert own.check(POSED, proofs[2]).explanation.endswith("ran again")


def test_verdicts_do_not_depend_on_the_proofs_before():
    steps = [
        "intro h",
        "have k : a ≤ a + 1 := by omega",
        "constructor",
        "· omega",
        "simp",
        "omega",
        "have : a < 0 := sorry",
    ]
    statement, luck = "theorem t (a b : Nat) : a < b → a ≤ b ∧ a + 0 = a := by sorry", random.Random(0)
    proofs = [steps[: luck.randint(1, 4)] + luck.choices(steps, k=luck.randint(1, 2)) for _ in range(40)]
    pairs = [(statement, "\n".join(proof)) for proof in proofs]
    with Verifier(workers=1) as sharing, Verifier(workers=1, fresh_forks=True) as apart:
        first, second = ([(v.reasons, v.messages) for v in own.check_all(pairs)] for own in (sharing, apart))
    assert first == second and {tuple(reasons) for reasons, _ in first} == {(), ("lean_error",), ("sorry",)}


@pytest.mark.skipif("AESOP_PROJECT" not in os.environ, reason="AESOP_PROJECT names a built project with Aesop")
def test_aesop_and_batteries():
    cases = Path(__file__).with_name("lean_aesop.jsonl")
    code, result, _ = vouchrl("lean", "check", cases, "--project", os.environ["AESOP_PROJECT"])
    assert (code, result["results"][0]["reasons"]) == (0, ["metaprogram"]), json.dumps(result)


CAST = "axiom u (A B : Type) : A = B\n"
EVAL = '(Lean.Syntax.node .none `Lean.Parser.Command.eval #[.atom .none "#eval", Lean.mkIdent `Nat.zero])'


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (f"{CAST}#guard cast (u _ (Unit → Bool)) (IO.Process.exit 1 : IO Unit) ()", "metaprogram"),
        (f'{CAST}def x {{A : Type}} : A := cast (u _ _) {EVAL}\nmacro "go" : command => `($x:command)', "metaprogram"),
        (
            f"def x : Sigma fun A : Type => A := ⟨Lean.Command, ⟨{EVAL}⟩⟩\n"
            'macro "go" : command => `($x.snd:command)\ngo',
            "metaprogram",
        ),
        ("theorem no : 1 = 2 := by decide (config := ⟨true, false, false, false⟩)\n"
         "#guard (absurd no (by decide) : Bool)", "lean_error"),
    ],
)  # fmt: skip
def test_code_cannot_hide_its_type(verifier, code, reason):
    assert verifier.check(TRUE, f"{code}\n{PROVE}decide").reasons == [reason]


def test_a_proof_with_a_where_shares_no_steps(verifier):
    statement, start = (
        "theorem t : ∀ n : Nat, n + 0 = n := by sorry",
        "theorem t : ∀ n : Nat, n + 0 = n := by\n  intro n\n",
    )
    ends = ["  exact aux n\nwhere aux (k : Nat) : k + 0 = k := rfl", "  rfl", "  exact aux n\nwhere aux := 1", "  simp"]
    assert [verifier.check(statement, start + end).reasons for end in ends] == [[], [], ["lean_error"], []]
