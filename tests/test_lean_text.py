"""Reading Lean text and completions, which needs no Lean."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from recipes import vouchrl

from vouchrl.lean.extraction import extract, readings
from vouchrl.lean.source import Statement, blanked, header, statement_of

POSED = Statement.of("import Std\nopen Nat\ndef one := 1\n/-- Doc. -/\n@[simp] theorem goal : one = 1 := by sorry\n")


def test_comments_and_strings_are_blanked_in_place():
    text = 'a /- b /- c -/ d -/ e "f -- \\" g" h\' -- i\n\'"\' r#"j"k"# l'
    assert blanked(text).split() == ["a", "e", "_" * 11, "h'", "___", "_" * 8, "l"] and len(blanked(text)) == len(text)
    assert header("/- import No -/\nmodule\npublic import A.B -- import Nor\nimport C open D")[0] == ["A.B", "C"]


@pytest.mark.parametrize(
    ("whole", "opening"),
    [
        ("theorem a (n := 1) : n = n := rfl", "theorem a (n := 1) : n = n "),
        ("theorem a : let x := 1; x = 1 := by\n  have := 2\n  rfl", "theorem a : let x := 1; x = 1 "),
        ("theorem a : ∀ n : Nat, n = n\n  | 0 => rfl\n  | _ => rfl", "theorem a : ∀ n : Nat, n = n\n"),
        ("theorem a : match 1 with\n  | _ => True := trivial", "theorem a : match 1 with\n  | _ => True "),
        (
            "theorem h : True := trivial\nlemma a : p ∧ q where\n  left := x",
            "theorem h : True := trivial\nlemma a : p ∧ q ",
        ),
        ('theorem a /- := -/ : ":=" = ":=" := rfl', 'theorem a /- := -/ : ":=" = ":=" '),
    ],
)
def test_a_statement_is_derived_from_a_whole_proof(whole, opening):
    assert statement_of(whole) == f"{opening}\n  := by sorry\n"


@pytest.mark.parametrize(
    ("completion", "code"),
    [
        ("<think>```lean\nsimp\n```</think>\nrfl", "rfl"),
        ("Here:\n```\nrfl\n```\n```python\nprint()\n```", "rfl"),
        ("Use ```rfl``` here", "rfl"),
        ("  rfl```", "rfl"),
        ("```lean\ntheorem goal : one = 1 := sorry\n```\nSo:\n```lean\nrfl\n```", "rfl"),
        ("<answer>rfl</answer>", "rfl"),
    ],
)
def test_extraction(completion, code):
    assert extract(POSED, completion).strip() == code


def test_a_theorem_alone_gets_what_it_does_not_declare():
    theorem = "theorem goal : one = 1 := rfl"
    assert readings(POSED, theorem) == [f"import Std\nopen Nat\ndef one := 1\n\n{theorem}"]
    assert readings(POSED, f"def one := 2\n{theorem}") == [f"import Std\nopen Nat\n\ndef one := 2\n{theorem}"]
    assert readings(POSED, "```lean\n-- nothing\n```") == []


PIECES = [
    "```",
    "lean",
    "\n",
    " ",
    "/-",
    "-/",
    '"',
    "'",
    "theorem goal",
    "example",
    ":=",
    "by",
    "sorry",
    "import A",
    "«",
    "\\",
]


@given(*[st.lists(st.sampled_from(PIECES), max_size=14).map("".join)] * 2)
def test_any_text_is_read_without_a_crash(statement, completion):
    assert len(blanked(completion)) == len(completion)
    assert all(
        isinstance(code, str) for code in readings(Statement.of(statement), completion) + readings(POSED, completion)
    )
    assert (statement_of(completion) or "sorry\n").endswith("sorry\n")


def test_the_shipped_registration_fits_the_shipped_cases():
    assert vouchrl("lean", "ceiling", "--verify-prereg")[1]["registered"] is True
    code, result, _ = vouchrl("lean", "ceiling", "--harvest", 5)
    assert code == 1 and "other harvest" in result["error"]


def test_without_lean_it_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("VOUCHRL_LEAN_HOME", str(tmp_path))
    (tmp_path / "cases.jsonl").write_text('{"statement": "theorem t : True := sorry", "completion": "trivial"}')
    code, result, _ = vouchrl("lean", "check", "cases.jsonl")
    assert code == 2 and "vouchrl lean setup" in result["error"]
    (tmp_path / "lakefile.toml").touch()
    (tmp_path / "lean-toolchain").write_text("leanprover/lean4:v4.9.0-rc1\n")
    code, result, _ = vouchrl("lean", "setup", "--project", ".")
    assert code == 2 and "Lean 4.9.0-rc1, and the verifier needs 4.33.0" in result["error"]
