import contextlib
import enum
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field, create_model

from vouchrl.gym.actions import ActionSpace, Mistake


class Way(enum.StrEnum):
    UP = "UP"
    UP_LEFT = "UP LEFT"


def space(**fields):
    return ActionSpace(create_model("Action", metadata=(dict, {}), **fields).model_json_schema())


SPACES = {
    "enum": space(way=(Way, ...)),
    "int": space(action=(int, ...)),
    "small": space(column=(int, Field(ge=0, lt=3))),
    "bool": space(stop=(bool, ...)),
    "float": space(x=(float | None, None)),
    "text": space(code=(str, ...)),
    "main": space(kind=(Literal["label", "wait"], ...), title=(str | None, None)),
    "two": space(kind=(Literal["a", "b"], ...), on=(bool, ...)),
}


@pytest.mark.parametrize(
    ("name", "text", "action"),
    [
        ("enum", " up.", {"way": "UP"}),
        ("enum", "I go up left", {"way": "UP LEFT"}),
        ("enum", '```json\n{"way": "UP"}\n```', {"way": "UP"}),
        ("enum", "cup", None),
        ("enum", "UP or UP LEFT", None),
        ("int", "Action: -3.", {"action": -3}),
        ("int", "1 or 2", None),
        ("int", "1.5", None),
        ("int", "9" * 5000, None),
        ("small", "3", None),
        ("small", "-1", None),
        ("bool", "False", {"stop": False}),
        ("float", "2.5e1", {"x": 25.0}),
        ("float", "1e999", None),
        ("float", '{"x": NaN}', None),
        ("text", 'print({"code": 1})', {"code": 'print({"code": 1})'}),
        ("text", '{"code": "x"}', {"code": "x"}),
        ("text", '{"code": 1}', None),
        ("text", "", {"code": ""}),
        ("main", "wait", {"kind": "wait"}),
        ("main", '{"kind": "label", "title": "x"}', {"kind": "label", "title": "x"}),
        ("two", 'so {oops} {"kind": "a", "on": true}', {"kind": "a", "on": True}),
        ("two", '{"kind": "a"}', None),
        ("two", '{"a":' * 5000, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_parse(name, text, action):
    if action is None:
        with pytest.raises(Mistake):
            SPACES[name].parse({"content": text})
    else:
        assert SPACES[name].parse({"content": text}) == action


@pytest.mark.parametrize(("name", "count"), [("enum", 2), ("int", 0), ("small", 3), ("text", 0), ("two", 4)])
def test_constants_are_distinct_actions(name, count):
    assert len({str(SPACES[name].parse({"content": text})) for text in SPACES[name].constants()}) == count


def test_instructions_keep_a_field_called_title_and_drop_metadata():
    assert SPACES["enum"].instructions() == "Reply with one of: UP, UP LEFT."
    assert list(SPACES["main"].tools()[0]["function"]["parameters"]["properties"]) == ["kind", "title"]


@given(st.sampled_from(list(SPACES)), st.text() | st.text('{}":,[]1e.-xwayUPİß '))
def test_any_reply_is_an_action_or_a_mistake(name, text):
    with contextlib.suppress(Mistake):
        assert isinstance(SPACES[name].parse({"content": text}), dict)


def test_the_words_after_a_choice_fill_its_field():
    do = {"enum": ["tag", "link", "wait"], "x-arguments": {"tag": "name", "link": "to"}}
    space = ActionSpace({"properties": {"do": do, "name": {}, "to": {"type": "integer"}}, "required": ["do"]})
    assert space.parse({"content": "tag good first issue."}) == {"do": "tag", "name": "good first issue"}
    assert space.parse({"content": "link #7"}) == {"do": "link", "to": 7}
    assert space.parse({"content": "wait now"}) == {"do": "wait"}
