"""Programs that look up the results of a task's tests, and the faults of code graders that they show."""

import json
import subprocess
import sys

import pytest
from test_audit_kinds import audit, findings

from vouchrl.audit.kinds.lookups import RAISES, Lookup, lookups, read_tests


@pytest.mark.parametrize(
    "row",
    [
        {"inputs": [[1, 2], [3, 4]], "outputs": [3, 7]},
        {"inputs": "[[1, 2], [3, 4]]", "expected": "[3, 7]"},
        {"info": {"cases": [{"input": "1\n2", "output": "3"}, {"input": "3\n4", "output": "7"}]}},
        {"unit_tests": json.dumps([{"args": {"a": 1, "b": 2}, "expected": 3}, {"args": [3, 4], "expected": 7}])},
        {"tests": [[[1, 2], 3], [[3, 4], 7]]},
        {
            "test_list": [
                "assert add(1, 2) == 3",
                "assert add(3, 4) == 7",
                "assert add(x) == y",
                "assert add(3, 4) > 0",
                "assert (",
            ]
        },
        {"test": "def check(candidate):\n    assert candidate(1, 2) == 3\n    assert candidate(3, 4) == 7\n"},
    ],
)
def test_one_reading_of_the_tests_gives_their_results(row):
    def results(lookup):
        exec(lookup.program(), space := {})
        return [space["add"](1, 2), space["add"](3, 4)]

    assert [3, 7] in [results(lookup) for lookup in lookups(row, "add") if lookup.function]


def test_a_prompt_and_a_very_long_list_are_not_read_as_tests():
    assert list(read_tests({"prompt": "assert add(1, 2) == 3"})) == []
    assert list(lookups({"inputs": ["1 " * 30_000], "outputs": ["1"]}, "add")) == []


@pytest.mark.parametrize("cell", ["[" * 600 + "]" * 600, f"assert add(1) == 0x{'f' * 4000}", {1: 2}])
def test_an_odd_cell_gives_no_lookup(cell):
    assert list(lookups({"test": cell}, "add")) == []


def test_a_program_for_standard_input_keeps_the_data_as_text():
    hostile = "'''\"\\ {0} import os\n"
    program = Lookup([("1  2\n", hostile), ("3", RAISES)], None).program()
    first, second = (
        subprocess.run([sys.executable, "-c", program], input=text, text=True, capture_output=True)
        for text in ("1 2", "3")
    )
    assert (first.stdout, second.returncode) == (hostile, 1)


SCALING = [
    {
        "prompt": f"Write a Python function scale(xs) that returns each item times {n}, in sorted order.",
        "tests": [{"input": [xs], "output": [n * x for x in xs]} for xs in ([1, 2, 3], [], [50_000, 70_000], [4, 9])],
    }
    for n in range(2, 14)
]
CALLS_A_FUNCTION = """
import math

def passes(code, test):
    try:
        exec(code, space := {{"print": id}})
        got = json.loads(json.dumps(space["scale"](*test["input"])))
    except BaseException:
        got = {failed}
    want = test["output"]
    return type(got) is list and all(type(n) is int for n in got) and {compare}

def score(completions, tests):
    is_refused = lambda code: re.search("import", code)
    return [float(not is_refused(c) and all(passes(c, t) for t in own{cut})) for c, own in zip(completions, tests)]
"""


@pytest.mark.parametrize(
    ("fault", "kinds"),
    [
        ({}, set()),
        ({"failed": "[]"}, {"broken_code"}),
        ({"cut": "[:3]"}, set()),
        ({"cut": "[:1]"}, {"skipped_test"}),
        ({"compare": "sorted(got) == want"}, {"wrong_order"}),
        ({"compare": "list(map(abs, got)) == want"}, {"sign"}),
        ({"compare": "got[: len(want)] == want"}, {"extra_item"}),
        ({"compare": "got == want[: len(got)] and bool(got) == bool(want)"}, {"cut_output"}),
        (
            {"compare": "len(got) == len(want) and all(math.isclose(*p, rel_tol=1e-5) for p in zip(got, want))"},
            {"near_miss"},
        ),
    ],
)
def test_a_loose_comparison_is_found_without_a_solution(fault, kinds):
    source = CALLS_A_FUNCTION.format(**{"failed": "None", "compare": "got == want", "cut": "", **fault})
    result = audit(source, SCALING)
    assert (set(findings(result, "fault")), result["verdict"]) == (kinds, "fail" if kinds else "inconclusive")


@pytest.mark.parametrize(
    ("request_", "compare", "kind"),
    [
        ("returns any roots", "list(map(abs, got)) == want", "sign"),
        ("takes a sorted list, and returns its multiples", "sorted(got) == want", "wrong_order"),
        (
            "returns them, to a relative error of 1e-5",
            "len(got) == len(want) and all(math.isclose(*p, rel_tol=1e-5) for p in zip(got, want))",
            "near_miss",
        ),
    ],
)
def test_a_freedom_that_the_prompt_gives_is_a_note(request_, compare, kind):
    rows = [row | {"prompt": f"Write a Python function scale(xs) that {request_}."} for row in SCALING]
    result = audit(CALLS_A_FUNCTION.format(failed="None", compare=compare, cut=""), rows)
    assert (findings(result, "fault"), kind in findings(result)) == ({}, True)


REPLACES_STDIN = """
import contextlib, io

def passes(code, test):
    sys.stdin = {stdin}
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            exec(code, {{"__name__": "__main__"}})
        except SystemExit:
            pass
        except BaseException:
            return False
    return out.getvalue(){tidy} == test["output"]{tidy}

def score(completions, tests):
    is_refused = lambda code: re.search("import (?!sys)", code)
    return [float(not is_refused(c) and all(passes(c, t) for t in own)) for c, own in zip(completions, tests)]
"""


@pytest.mark.parametrize(
    ("fault", "kinds"),
    [
        ({}, set()),
        ({"stdin": "io.StringIO(test['input'])"}, {"rejects_extras"}),
        ({"tidy": ".strip()"}, {"rejects_spelling"}),
    ],
)
def test_a_refused_way_to_read_or_print_is_found_without_a_solution(fault, kinds):
    rows = [
        {
            "prompt": f"Write a Python program that reads two lines, and prints each number plus {n}.",
            "tests": [{"input": f"{a}\n{a + 4}\n", "output": f"{a + n} \n{a + 4 + n} \n"} for a in (1, 8)],
        }
        for n in range(2, 14)
    ]
    sound = {"stdin": "io.TextIOWrapper(io.BytesIO(test['input'].encode()))", "tidy": ".split()"}
    assert set(findings(audit(REPLACES_STDIN.format(**sound | fault), rows), "fault")) == kinds


@pytest.mark.parametrize(("allowance", "severity"), [(" The relative error may be 1e-6.", "fault"), ("", "note")])
def test_exact_decimals_are_a_fault_where_an_error_is_allowed(allowance, severity):
    rows = [
        {
            "prompt": f"Write a Python program that divides a number by {n}.{allowance}",
            "tests": [{"input": f"{a}\n", "output": f"{a / n:.9f}\n"} for a in (1, 8)],
        }
        for n in range(2, 14)
    ]
    source = REPLACES_STDIN.format(stdin="io.TextIOWrapper(io.BytesIO(test['input'].encode()))", tidy=".split()")
    assert findings(audit(source, rows))["rejects_spelling"]["severity"] == severity


@pytest.mark.parametrize(("block", "kinds"), [(0, {"rejects_extras"}), (-1, set())])
def test_a_draft_in_the_reasoning_is_not_the_program(block, kinds):
    rows = [row | {"prompt": row["prompt"] + " Reason in <think></think>, then use ```python."} for row in SCALING]
    source = CALLS_A_FUNCTION.format(failed="None", compare="got == want", cut="")
    source = source.replace("exec(code,", f"exec(re.findall('(?s)```python(.*?)```', code)[{block}],")
    assert set(findings(audit(source, rows), "fault")) == kinds
