"""Reading a policy's calls, and showing it a server's observations."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vouchrl import Fault
from vouchrl.gym.actions import Mistake
from vouchrl.gym.rules import Rules
from vouchrl.gym.tools import Toolbox, check_result, result_text
from vouchrl.gym.views import View

FIND = {"properties": {"name": {"type": "string"}, "limit": {"type": "integer"}}, "required": ["name"]}
TOOLS = Toolbox(
    [{"name": "find", "input_schema": FIND}, {"name": "odd", "input_schema": {"type": "dict", "required": True}}]
)
LONG = "These are the rules of the game, which are long."


def calls(text):
    return [(call["tool_name"], call["arguments"]) for call in TOOLS.read({"content": text}).calls]


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ('Sure: {"tool_name": "find", "arguments": {"name": "Ann"}}', [("find", {"name": "Ann"})]),
        ('<tool_call>{"name": "find", "arguments": "{\\"name\\": \\"}\\"}"}</tool_call>', [("find", {"name": "}"})]),
        ('[{"tool_name": "odd"}, {"name": "odd", "arguments": {"a": 1}}]', [("odd", {}), ("odd", {"a": 1})]),
        ('find("a)b", limit=2) and so on', [("find", {"name": "a)b", "limit": 2})]),
        ("find(Ann)", [("find", {"name": "Ann"})]),
        (r'find("\boxed{1}\n")', [("find", {"name": "\\boxed{1}\n"})]),
        ("odd(a=1, b=true)", [("odd", {"a": 1, "b": True})]),
        ("find(17)", [("find", {"name": "17"})]),
        ("I would call find(Ann).", []),
        ('{"name": "Ann", "age": 3}', []),
        ("", []),
    ],
)
def test_calls_and_final_replies(text, found):
    assert calls(text) == found


@pytest.mark.parametrize(
    "text",
    [
        '{"tool_name": "verify", "arguments": {}}',
        '{"tool_name": ["find"]}',
        '{"tool_name": "find", "arguments": {"name": 3}}',
        '{"tool_name": "odd", "arguments": {"a": NaN}}',
        '{"tool_name": "odd", "arguments": [1]}',
        '{"tool_name": "find", "arguments": {"name": "A',
        "find()",
        "find(open('x'))",
        "find('a', 1, 2)",
    ],
)
def test_a_bad_call_is_a_mistake(text):
    with pytest.raises(Mistake):
        calls(text)


@given(
    st.lists(
        st.sampled_from(
            ["find(", ")", "{", "}", '"tool_name":', '"find"', "**", "*", "b'x'", "{1}", "1e999", ",", "\0", "a="]
        )
    )
)
def test_any_reply_is_calls_that_can_be_sent_or_a_mistake(parts):
    try:
        found = calls("".join(parts))
    except Mistake:
        found = []
    assert json.loads(json.dumps(found, allow_nan=False)) == [list(call) for call in found]


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ({"content": [{"type": "text", "text": "hi"}, {"type": "image", "data": "AAAA"}], "data": "hi"}, "hi\n[image]"),
        ({"content": [], "data": []}, "[]"),
        ({"content": "a page"}, '{"content": "a page"}'),
        (0, "0"),
    ],
)
def test_a_result_loses_its_envelope(result, text):
    assert result_text({"tool_name": "find", "result": result, "error": None}) == text


@pytest.mark.parametrize(
    ("kind", "message", "by_default", "if_shown"),
    [
        ("invalid_args", "no such argument", Mistake, Mistake),
        ("execution_error", "1 validation error for call[find]", Mistake, Mistake),
        ("execution_error", "Error calling tool 'find': disk full", Fault, None),
        ("tool_not_found", "Error calling tool 'find': database not found", Fault, None),
        ("timeout", "timed out", Fault, Fault),
        ("transport_error", "lost", Fault, Fault),
    ],
)
def test_whose_fault_an_error_is(kind, message, by_default, if_shown):
    def raised(shows):
        try:
            check_result({"error": {"error_type": kind, "message": message}}, "it", shows)
        except (Mistake, Fault) as error:
            return type(error)

    assert (raised(False), raised(True)) == (by_default, if_shown)


def test_an_error_in_plain_text_is_a_fault_too():
    with pytest.raises(Fault, match="connection refused"):
        check_result({"error": "connection refused"}, "it", False)


@pytest.mark.parametrize(
    ("observation", "shown"),
    [
        ({"metadata": {"task": {"question": "Why?", "answer": "So."}}}, "Why?"),
        ({"metadata": {"question": "Why?", "choices": ["a", "b"], "label": 1}}, 'question: Why?\nchoices: ["a", "b"]'),
        (
            {"metadata": {"question": "Why?", "options": [{"text": "a", "is_right": True}]}},
            'question: Why?\noptions: [{"text": "a"}]',
        ),
        (
            {"metadata": {"question": "Why?", "context": {"db": 1, "groundTruth": 2}}},
            'question: Why?\ncontext: {"db": 1}',
        ),
        ({"metadata": {"prompt": [{"role": "user", "content": "Why?"}]}}, "user: Why?"),
        ({"metadata": {"prompt": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]}}, ""),
        ({"task": {"question": "Why?", "answer": "So."}}, 'task: {"question": "Why?"}'),
        ({"metadata": {"expected": {"query": "select 1"}, "status": "ready"}}, ""),
        ({"task": "Why?", "expected_answer": "So.", "tool_name": "reset", "metadata": {}}, "Why?"),
    ],
)
def test_a_tool_server_shows_its_task_and_not_its_answer(observation, shown):
    assert View(Rules(), has_tools=True).opening(observation) == shown
    assert "So." not in View(Rules(show="all"), has_tools=True).latest([{}, observation])


@pytest.mark.parametrize(
    ("observations", "shown"),
    [
        ([{"text": LONG}, {"text": LONG + "\nToo low."}], "Too low."),
        ([{"text": f"{LONG}\n\nx..\n..."}, {"text": f"{LONG}\n\nx..\n..o"}], "x..\n..o"),
        ([{"text": "Go."}, {"text": "Go.\nNo."}], "No."),
        ([{"text": "turn 1"}, {"text": "turn 12"}], "turn 12"),
        ([{"text": LONG}, {"text": LONG}], LONG),
        ([{"rules": LONG, "hint": ""}, *[{"rules": LONG, "hint": "low"}] * 2], "hint: low"),
        ([{"id": 1, "at": [0]}, {"id": 1, "at": [1]}, {"id": 1, "at": [0]}], "at: [0]"),
        ([{"moves": ["a"]}, {"moves": ["a", "b"]}], 'moves: ["a", "b"]'),
        ([{"log": [{"said": LONG}]}, {"log": [{"said": LONG}, {"said": "b"}]}], 'log, added: [{"said": "b"}]'),
    ],
)
def test_only_what_is_new_is_shown(observations, shown):
    assert View(Rules(), has_tools=False).latest(observations) == shown
    for rules in (Rules(show="all"), Rules(rules_version=1)):
        view = View(rules, has_tools=False)
        assert view.latest(observations) == view.opening(observations[-1])
