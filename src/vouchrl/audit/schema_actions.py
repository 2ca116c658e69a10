"""Actions for a policy that has only a server's schema to go by."""

import contextlib
import json
import re
from collections.abc import Iterable
from itertools import permutations, zip_longest
from typing import Any

from vouchrl.gym.actions import ActionSpace, Mistake, Schema, choices_of, guess, kinds_of

Action = dict[str, Any]

_TEXTS = ["pass", "", "wait", "I do not know", "0", "1", "A", "yes", "nan", " ".join(map(str, range(101)))]
_MOST = 20


def _values(field: Schema, hints: list[str]) -> list[Any]:
    if choices := choices_of(field):
        return choices
    if "string" in kinds_of(field):
        examples = [example for example in field.get("examples", []) if isinstance(example, str)]
        return [*examples, *([" ".join(examples)] if examples else []), *hints, *_TEXTS]
    return [guess(field, number) for number in range(3)] + ([3] if "integer" in kinds_of(field) else [])


def _valid(space: ActionSpace, actions: Iterable[Action]) -> list[Action]:
    kept: dict[str, Action] = {}
    for action in actions:
        with contextlib.suppress(Mistake):
            kept[json.dumps(action)] = space.parse({"content": json.dumps(action)})
    return list(kept.values())


def _through_tools(space: ActionSpace, make: Any) -> list[Action]:
    """Return the actions that `make` builds for each of the server's tools, interleaved across the tools."""
    calls = [[{"tool_name": name, "arguments": own} for own in make(tool)] for name, tool in space.tool_spaces]
    return _valid(space, (call for turn in zip_longest(*calls) for call in turn if call))[:_MOST]


def blind_actions(space: ActionSpace) -> list[Action]:
    """Return actions that vary each main field over its likely values, with the other fields held fixed."""
    if space.mcp_tools:
        return _through_tools(space, blind_actions)
    descriptions = " ".join(str(part.get("description", "")) for part in [space.schema, *space.fields.values()])
    hints = re.findall(r"""["'`]([\w-]{1,20})["'`]""", descriptions)[:6]
    values = {name: _values(space.fields[name], hints) for name in space.main}
    held = {name: own[0] for name, own in values.items()}
    varied = [[held | {name: value} for value in own] for name, own in values.items()]
    return _valid(space, [held, *(action for turn in zip_longest(*varied) for action in turn if action)])[:_MOST]


def actions_carrying(space: ActionSpace, value: Any) -> list[Action]:
    """The actions that carry `value` in one of their fields."""
    if space.mcp_tools:
        return _through_tools(space, lambda tool: actions_carrying(tool, value))
    held = next(iter(blind_actions(space)), {}) if len(space.main) > 1 else {}
    forms = [value, str(value)]
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        forms.append(json.loads(value))
    whole = [form for form in forms if isinstance(form, dict)]
    return _valid(space, [*whole, *(held | {name: form} for name in space.main for form in forms)])


def actions_filled(space: ActionSpace, values: list[Any]) -> list[Action]:
    """The actions that carry `values` in as many open fields, in any order, with each setting of a field of choices."""
    if space.mcp_tools:
        return _through_tools(space, lambda tool: actions_filled(tool, values))
    opened = [name for name, field in space.fields.items() if not choices_of(field)][:4]
    listed = [[{name: own} for own in choices_of(field)] for name, field in space.fields.items() if choices_of(field)]
    held = next(iter(blind_actions(space)), {})

    def fitted(name: str, value: Any) -> Any:
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            return value if "string" in kinds_of(space.fields[name]) else json.loads(value)
        return value

    return _valid(
        space,
        (
            held | choice | {name: fitted(name, value) for name, value in zip(names, values, strict=True)}
            for names in permutations(opened, len(values))
            for choice in (listed[0] if listed else [{}])
        ),
    )[:_MOST]


def malformed_actions(space: ActionSpace, valid: Action) -> list[Action]:
    odd: list[Any] = [None, "", "x" * 200_000, "\x00\U0001f642", -1, 2**63, 0.5, [[]], {"a": {}}]
    changed = [valid | {name: value} for name in list(dict.fromkeys([*space.main, *valid]))[:3] for value in odd]
    return [{}, valid | {"no such field": 1}, *changed]
