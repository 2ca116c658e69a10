"""Reading Lean text and completions, which needs no Lean."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from recipes import vouchrl

from vouchrl.lean.extraction import extract, interpretations, readings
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
        ("```lean\n/- a\n```c\nb\n```\n-/\nrfl\n```", "/- a\n```c\nb\n```\n-/\nrfl"),
        ("  /- a\n```c\nb\n```\n-/\n  rfl\n```\nDone.", "/- a\n```c\nb\n```\n-/\n  rfl"),
        ("```lean\nsimp /- cut off\n```\nAgain:\n```lean\n/- so -/ rfl\n```", "/- so -/ rfl"),
        ("It is +/- 1.\n```lean\nrfl\n```\nor -/+ 1.", "rfl"),
        ("```lean\nrfl\n```\nThen:\n```lean\nopen Nat\n-- use\nexample : one = 1 := goal\n```", "rfl"),
        ("```lean\nrfl\n```\nThen:\n```lean\ntheorem use : one = 1 := goal\n```", "rfl"),
    ],
)
def test_extraction(completion, code):
    assert extract(POSED, completion).strip() == code


def test_a_theorem_alone_gets_what_it_does_not_declare():
    theorem = "theorem goal : one = 1 := rfl"
    assert readings(POSED, theorem) == [f"import Std\nopen Nat\ndef one := 1\n\n{theorem}"]
    assert readings(POSED, f"def one := 2\n{theorem}") == [f"import Std\nopen Nat\n\ndef one := 2\n{theorem}"]
    assert readings(POSED, "```lean\n-- nothing\n```") == []


@pytest.mark.parametrize(
    ("text", "name", "is_definition", "is_begun"),
    [
        ("abbrev a_solution : Nat := sorry\n-- 3\ntheorem a : 3 = a_solution :=\nsorry", "a", False, False),
        ("abbrev a_solution : Nat := sorry\ntheorem a : ∀ n, n = a_solution := by\n  intro n\n", "a", False, True),
        ("theorem a : True := sorry\ntheorem b : True := by exact a", "a", False, False),
        ("theorem a : True := sorry\nnoncomputable def b (n := 1) : Nat :=", "b", True, False),
        ("instance : Inhabited Nat where\n  default := sorry", "", True, False),
        ("theorem a : True := by\n  have h : True := by", "a", False, True),
        ("theorem a : let x := 1; x = 1", "a", False, False),
    ],
)
def test_a_statements_target(text, name, is_definition, is_begun):
    posed = Statement.of(text)
    assert (posed.name, posed.is_definition, bool(posed.begun)) == (name, is_definition, is_begun)
    assert "sorry" in posed.text


def test_a_body_is_read_as_a_term_only_if_it_does_not_parse_as_tactics():
    tactics, term = interpretations(POSED, "have h := 1\nsimp")
    assert (tactics.after, term.after) == (None, "parse") and term.code.endswith(":=\n  have h := 1\n  simp\n")


def test_a_repeated_preamble_is_put_back_in_the_statements_words():
    code = "import Std\n-- mine\nopen  Nat\ndef one :=\n  1\ntheorem goal : one = 1 := rfl"
    assert readings(POSED, code) == ["import Std\nopen Nat\ndef one := 1\ntheorem goal : one = 1 := rfl\n"]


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
    "instance",
    "def a",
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
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "lakefile.toml").touch()
    (tmp_path / "lean-toolchain").write_text("leanprover/lean4:v4.9.0-rc1\n")
    code, result, _ = vouchrl("lean", "setup", "--project", ".")
    assert code == 2 and "pins Lean 4.9.0-rc1, and there is no lake" in result["error"]
