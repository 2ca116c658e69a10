"""Tables as pandas, editors and other code pages save them."""

import json
from pathlib import Path

import pandas
import pytest
import recipes
from datasets import Dataset
from recipes import vouchrl

from vouchrl import InputError
from vouchrl.core.tables import read_table
from vouchrl.envs.data import Split

CHAT = [{"role": "system", "content": 'Say "it\'s" }\n {\\d.'}, {"role": "user", "content": "What is 2+2? é"}]
RUSSIAN = 'prompt,answer\n"Привет, мир",да\n'
WRITERS = {
    "pandas": lambda rows: pandas.DataFrame(rows).to_csv("a.csv", index=False),
    "datasets": lambda rows: Dataset.from_list(rows).to_csv("a.csv"),
    "json": lambda rows: pandas.DataFrame(rows).assign(prompt=json.dumps(CHAT)).to_csv("a.csv", index=False),
}


def plan(*flags):
    return vouchrl("train", recipes.write('data = "../a.csv"\nreward = "rewards.py:varied"'), "--dry-run", *flags)


def audit(*flags):
    recipes.write()
    return vouchrl("audit", "grader", "project/rewards.py:exact", "--data", "a.csv", *flags)


@pytest.mark.parametrize("writer", WRITERS)
def test_messages_in_a_cell_are_messages(writer):
    WRITERS[writer]([{"prompt": CHAT, "answer": "[1]"}] * 2)
    split = Split.of("a.csv", read_table(Path("a.csv")), None, None)
    assert split.prompts == [CHAT] * 2 and split.rows[0]["answer"] == "[1]"


@pytest.mark.parametrize(
    "text", ["[{'a': 1}] is a list", "[{'role': 'user'}]", "[{open('made', 'w')}]", "[{" * 9999], ids=range(4)
)
def test_other_text_in_brackets_stays_text(text):
    assert Split.of("a", [{"prompt": text}], None, None).prompts == [text] and not Path("made").exists()


@pytest.mark.parametrize("command", [plan, audit])
def test_a_row_that_lacks_its_answer_is_named(command):
    Path("a.csv").write_text("prompt,answer\nWhat is 2+2?,4\n\nWhat is 3+3?\n")
    code, result, _ = command()
    assert code == 2 and "a.csv, row 2 (line 4): 'answer' is missing" in result["error"]


@pytest.mark.parametrize("column", ["note", "reference"])
def test_a_row_that_lacks_another_cell_is_read_with_a_warning(column):
    Path("a.csv").write_text(f"prompt,answer,{column}\nOne?,1,easy\nTwo?,2\nThree?,,\n")
    code, _, errors = plan()
    assert code == 0 and f"row 2 (line 3): '{column}' is missing" in errors and errors.count("\n") == 1


@pytest.mark.parametrize(
    ("line", "prompt"),
    [
        ('"Hamlet" was written by?', '"Hamlet" was written by?'),
        ('"Unclosed', '"Unclosed'),
        ('"a ""b""\tc"', 'a "b"\tc'),
    ],
)
def test_tsv_with_and_without_quoting(line, prompt):
    Path("a.tsv").write_text(f"prompt\tanswer\n{line}\tShakespeare\nNext\t1\n")
    assert read_table(Path("a.tsv")) == [{"prompt": prompt, "answer": "Shakespeare"}, {"prompt": "Next", "answer": "1"}]


@pytest.mark.parametrize(
    "text",
    ['a\tb\n"say ""hi"""\t1\n"5" nails"\t2', 'a\tb\n1\t"one\ntwo"\n2\t"cut off', '"a"\t"b"\n"x"\t"1"\n"y"\t"2'],
)
def test_quoted_tsv_that_is_damaged_is_not_read_as_plain(text):
    Path("a.tsv").write_text(text)
    with pytest.raises(InputError, match=r"line [34]: not valid CSV"):
        read_table(Path("a.tsv"))


@pytest.mark.parametrize("command", [plan, audit])
def test_a_file_that_is_not_unicode_gets_a_warning_until_its_encoding_is_given(command):
    Path("a.csv").write_bytes((RUSSIAN + "Пока,нет\n").encode("cp1251"))
    errors = command()[2]
    assert "read as Windows-1252, and line 2 reads '\"Ïðèâåò, ìèð\",äà'" in errors and "--encoding" in errors
    code, _, errors = command("--encoding", "cp1251")
    assert code != 2 and "Windows-1252" not in errors
    for name, cause in [
        ("utf-8", "not valid utf-8"),
        ("klingon", "not a text encoding"),
        ("hex", "not a text encoding"),
    ]:
        code, result, _ = command("--encoding", name)
        assert code == 2 and cause in result["error"]


def test_a_recipe_names_its_datas_encoding():
    recipe = recipes.write('data = "../a.csv"\nreward = "rewards.py:varied"\nencoding = "cp1251"')
    Path("a.csv").write_bytes((RUSSIAN + "Пока,нет\n").encode("cp1251"))
    recipes.run(recipe, out="run")
    assert read_table(Path("run/inputs/train.jsonl"))[0] == {"prompt": "Привет, мир", "answer": "да"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    "cell", ["É", "“Hi” ok…", "½ ÷ ¼", "\x1b[31mred", "x+AGE-b ~{a~}", "中文" * 200, "😀"], ids=range(7)
)
def test_short_files_are_not_guessed_at(cell, encoding, caplog):
    cell = cell.encode(encoding, "replace").decode(encoding)
    Path("a.csv").write_bytes(f"BM\n{cell}\n".encode(encoding))
    assert read_table(Path("a.csv")) == [{"BM": cell}]
    assert bool(caplog.text) == (encoding == "cp1252" and not cell.isascii())


def test_bytes_that_are_in_no_known_encoding_are_refused():
    Path("a.csv").write_bytes("prompt\nこんにちは世界\n".encode("shift_jis"))
    with pytest.raises(InputError, match="--encoding"):
        read_table(Path("a.csv"))
    assert read_table(Path("a.csv"), encoding="shift_jis") == [{"prompt": "こんにちは世界"}]
