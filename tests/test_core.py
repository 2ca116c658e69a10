import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vouchrl import InputError
from vouchrl.core import seeds, stats, tables
from vouchrl.core.prompts import fill
from vouchrl.envs.task_bank import LABELS, task

ROWS = [{"prompt": 'Café, "x"; y\nz\u2028', "answer": "007"}, {"prompt": "b|c", "answer": "1,5"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(separator=",", header=("prompt", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tables.read_table(tmp_path / name, ["prompt", "answer"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", "\n" + LINES.replace("}\n", "}\n \n")),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.csv", as_csv()),
        ("a.csv", "sep=;\n" + as_csv(";") + ";\n\n"),
        ("a.tsv", as_csv("\t")),
        ("a.csv", "```csv\n" + as_csv() + "```\n"),
        ("a.csv", as_csv().replace("b|c", "\ufeffprompt,answer\nb|c")),
        ("a.csv", as_csv().replace("prompt,", "prompt, ").replace(',"1', ', "1')),
        ("a.jsonl", LINES.replace('"answer"', '"Answer"', 1)),
        ("a.csv", "Prompts, answers and more,,\n,,\n" + as_csv(header=(" Prompt", "ANSWER "))),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text, newline, encoding):
    assert read(tmp_path, name, text.replace("\n", newline).encode(encoding)) == ROWS


def test_windows_1252_parquet_and_uneven_rows(tmp_path):
    assert read(tmp_path, "a.csv", "prompt\nCafé €\n".encode("cp1252")) == [{"prompt": "Café €"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert tables.read_table(tmp_path / "a.parquet") == ROWS
    assert read(tmp_path, "a.csv", "prompt,answer\n 4, 5\n") == [{"prompt": " 4", "answer": " 5"}]
    assert read(tmp_path, "a.jsonl", '{"Answer": 1, "answer": 2}') == [{"Answer": 1, "answer": 2}]
    assert read(tmp_path, "a.jsonl", '{"a": 1}\n{"b": 2}') == [{"a": 1, "b": None}, {"a": None, "b": 2}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + "{oops}\n", "line 3: not valid JSON"),
        ("a.jsonl", LINES + "3\n", "line 3: each row must be"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"prompt": "é'.encode() + b'\x81"}', "not valid text"),
        ("a.jsonl", "\n", "no rows"),
        ("a.csv", "prompt,answer\n", "no rows"),
        ("a.csv", "prompt,answer\na,b,c\n", "line 2: 3 fields"),
        ("a.csv", 'prompt,answer\n"a,b\nc,d\n', "check its quotes"),
        ("a.csv", "prompt,prompt\na,b\n", "twice"),
        ("a.csv", b"PK\x03\x04\0\0", "not a text file"),
        ("a.parquet", "prompt", "not a readable Parquet"),
        ("a.xlsx", "prompt", "cannot read a table"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_table_gets_one_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read(tmp_path, name, content)
    assert "\n" not in str(caught.value) and name in str(caught.value)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(tables.SIZE_LIMIT + 1)
    with pytest.raises(InputError, match="larger than the limit of 2,048 MiB"):
        tables.read_table(tmp_path / "a.csv")


def test_what_fills_a_template_is_not_a_template():
    assert fill('{a} {{a}} {"k": 1} {n}', {"a": "{n} \\1", "n": [1]}) == '{n} \\1 {a} {"k": 1} [1]'


def test_intervals_match_published_values():
    assert stats.wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe 1998, method 3
    assert stats.mean_interval([0.0] * 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert stats.mean_interval([0.5]) is None
    for count, t in [(2, 12.706), (3, 4.303), (4, 3.182), (11, 2.228), (101, 1.984)]:
        low, high = stats.mean_interval([float(count)] + [0.0] * (count - 1))  # mean 1, standard error 1
        assert (low + high) / 2 == pytest.approx(1) and high - 1 == pytest.approx(t, rel=0.01)


@given(st.integers(0, 2**32), st.integers(0, 10**7), st.integers(0, 1000))
def test_training_never_draws_a_held_out_seed(seed, batch, group):
    assert seeds.HELD_OUT_SEEDS <= seeds.training_seed(seed, batch, group) < 2**31


def test_tasks_are_held_out_balanced_and_not_won_by_hedging():
    train, test = ([task(seed, split) for seed in range(3000)] for split in ("train", "test"))
    assert not {t.title for t in train} & {t.title for t in test}
    assert [sum(t.reward(label) for t in test) for label in LABELS] == [1000] * 3
    assert not any(t.reward("bug feature spam") or t.reward("") for t in test)
