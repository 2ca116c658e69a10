"""Turning a server's action schema into instructions and tools for a policy, and the policy's replies into actions."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Iterator
from itertools import islice, product
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

from vouchrl.core.episode import Message, Tool
from vouchrl.core.errors import PermanentFault, one_line

Schema = dict[str, Any]

_TOOL = "act"
_MOST_CONSTANTS = 16
_MOST_BRACES = 32  # places in a reply where a JSON object is looked for
_DEEPEST_REFERENCE = 6


class Mistake(Exception):
    """The reply is not an action. The message is for the policy to read."""


class ActionSpace:
    """The actions that `schema` allows. `mcp_tools` are those of a server whose one action is to call a tool."""

    def __init__(self, schema: Schema, mcp_tools: list[dict[str, Any]] | None = None) -> None:
        try:
            Draft202012Validator.check_schema(schema)
        except SchemaError as error:
            raise PermanentFault(f"the server's action schema is not valid: {one_line(error.message)}") from error
        self._validator = Draft202012Validator(schema, registry=Registry())  # an empty registry fetches nothing
        self.mcp_tools = mcp_tools
        self.schema: Schema = inlined(schema, schema.get("$defs", {}))
        self._required: list[str] = self.schema.get("required", [])
        self.fields: dict[str, Schema] = {
            name: field if isinstance(field, dict) else {}
            for name, field in self.schema.get("properties", {}).items()
            if name != "metadata" or name in self._required
        }
        self.main = main = [name for name in self._required if name in self.fields] or list(self.fields)
        is_plain = len(main) == 1 and not mcp_tools and kinds_of(self.fields[main[0]]).isdisjoint({"object", "array"})
        self._plain = main[0] if is_plain else None
        """The field that a reply in plain text fills, if one field is enough."""

    @property
    def is_free_text(self) -> bool:
        field = self.fields[self._plain] if self._plain else None
        return field is not None and not choices_of(field) and "string" in kinds_of(field)

    @functools.cached_property
    def tool_spaces(self) -> list[tuple[str, "ActionSpace"]]:
        """Each MCP tool's name, and the arguments that it allows."""
        return [(tool["name"], ActionSpace(tool.get("input_schema") or {})) for tool in self.mcp_tools or []]

    @staticmethod
    def calls_mcp_tools(schema: Schema, or_lists_them: bool = True) -> bool:
        """With `or_lists_them`, the call may be one of several kinds of action."""
        kinds = _variants(inlined(schema, schema.get("$defs", {}))) if or_lists_them else []
        return any({"type", "tool_name", "arguments"} <= set(one.get("properties", {})) for one in [schema, *kinds])

    def tools(self) -> list[Tool]:
        """The actions as tools, in the form that chat templates take."""
        if self.mcp_tools:
            return as_functions(self.mcp_tools)
        description = self.schema.get("description", "Take an action in the environment.")
        return as_functions([{"name": _TOOL, "description": description, "input_schema": self._parameters()}])

    def instructions(self) -> str:
        """How to write an action without tool calls."""
        if self.mcp_tools:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in self.tools())
            return f'Reply with one JSON object, {{"tool_name": ..., "arguments": {{...}}}}. The tools are:\n{listed}'
        schema = json.dumps(self._parameters(), ensure_ascii=False)
        if self._plain is None:
            return f"Reply with one JSON object that fits this schema:\n{schema}"
        field = self.fields[self._plain]
        if choices := choices_of(field):
            wanted = "one of: " + ", ".join(map(_spelled, choices))
        else:
            wanted = f"the {self._plain} alone" + ("" if "string" in kinds_of(field) else ", as a number")
        text = f"{field.get('description', '')} Reply with {wanted}.".strip()
        return text if len(self.fields) == 1 else f"{text} Or reply with one JSON object of this schema:\n{schema}"

    def constants(self) -> list[str]:
        """Replies for the actions that the schema lists or gives as examples; none where it leaves them open."""
        names = [self._plain] if self._plain else self._required
        options = [choices_of(self.fields.get(n, {})) or self.fields.get(n, {}).get("examples", []) for n in names]
        combinations = islice(product(*options), _MOST_CONSTANTS) if names else []
        if self._plain:
            return [_spelled(value) for (value,) in combinations]
        return [json.dumps(dict(zip(names, values, strict=True))) for values in combinations]

    def examples(self) -> list[dict[str, Any]]:
        """A few actions that the schema allows: its constants, or else guesses from the types of its fields."""
        actions = []
        guesses = ({name: guess(self.fields.get(name, {}), n) for name in self.main} for n in range(3))
        for text in self.constants() or map(json.dumps, guesses):
            with contextlib.suppress(Mistake):
                actions.append(self.parse({"content": text}))
        return actions

    def parse(self, reply: Message) -> dict[str, Any]:
        """The action in an assistant's message. Raises `Mistake` where there is none that the schema allows."""
        calls = reply.get("tool_calls")
        action = self._from_calls(calls) if calls else self._from_text(str(reply.get("content") or "").strip())
        if self.mcp_tools:
            action = {**action, "type": "call_tool"}
            if action.get("tool_name") not in [tool["name"] for tool in self.mcp_tools]:
                raise Mistake("no such tool")
        try:
            json.dumps(action, allow_nan=False, ensure_ascii=False).encode()
            problem = best_match(self._validator.iter_errors(action))
        except (ValueError, TypeError, RecursionError) as error:
            raise Mistake("the action cannot be written as JSON") from error
        except Unresolvable as error:
            raise PermanentFault(f"the server's action schema refers outside itself: {one_line(error)}") from error
        if problem is not None:
            raise Mistake(one_line(problem.message, 160))
        return action

    def _parameters(self) -> Schema:
        if not self.fields:
            return self.schema
        return {"type": "object", "properties": self.fields, "required": self._required}

    def _from_calls(self, calls: list[dict[str, Any]]) -> dict[str, Any]:
        if len(calls) > 1:
            raise Mistake("call one tool at a time")
        name, arguments = calls[0]["function"]["name"], calls[0]["function"].get("arguments", {})
        if self.mcp_tools:
            return {"tool_name": name, "arguments": arguments}
        if name != _TOOL or not isinstance(arguments, dict):
            raise Mistake(f"the only tool is {_TOOL}, and its arguments are an object")
        return arguments

    def _from_text(self, text: str) -> dict[str, Any]:
        found = next((one for _, _, one in json_objects(text, _MOST_BRACES)), None)
        if self._plain is None:
            if found is None:
                raise Mistake("the reply has no JSON object")
            return found
        field = self.fields[self._plain]
        is_free_text = self.is_free_text
        # Free text may itself contain JSON, so it is parsed as a JSON action only if the whole reply is one object.
        if found is not None and self._plain in found and (not is_free_text or (text[0], text[-1]) == ("{", "}")):
            return found
        # A schema's `x-arguments` says which field the words after a choice fill, as in "label bug".
        word, _, rest = text.partition("\n")[0].partition(" ")
        if (rest := rest.strip().rstrip(".")) and (name := field.get("x-arguments", {}).get(word)) in self.fields:
            is_text = "string" in kinds_of(self.fields[name])
            return {self._plain: word, name: rest if is_text else _one_value(rest, self.fields[name])}
        return {self._plain: text if is_free_text else _one_value(text, field)}


def as_functions(tools: list[dict[str, Any]]) -> list[Tool]:
    """MCP's tools in the form that chat templates take."""
    functions = [
        {"name": tool["name"], "description": tool.get("description", ""), "parameters": tool.get("input_schema", {})}
        for tool in tools
    ]
    return [{"type": "function", "function": function} for function in functions]


def inlined(node: Any, definitions: Schema, depth: int = 0) -> Any:
    """`node` with its references written out and without titles, which only cost the policy tokens."""
    if isinstance(node, list):
        return [inlined(item, definitions, depth) for item in node]
    if not isinstance(node, dict):
        return node
    kept = {
        key: inlined(value, definitions, depth)
        for key, value in node.items()
        if key != "$defs" and not (key in ("title", "$ref") and isinstance(value, str))
    }
    if isinstance(reference := node.get("$ref"), str) and depth < _DEEPEST_REFERENCE:
        return {**inlined(definitions.get(reference.rpartition("/")[2], {}), definitions, depth + 1), **kept}
    return kept


def _variants(field: Schema) -> list[Schema]:
    parts = field.get("anyOf") or field.get("oneOf") or field.get("allOf") or [field]
    return [part for part in parts if isinstance(part, dict) and part.get("type") != "null"]


def kinds_of(field: Schema) -> set[str]:
    types = [part.get("type", "string") for part in _variants(field)]
    return {kind for entry in types for kind in ([entry] if isinstance(entry, str) else entry)}


def choices_of(field: Schema) -> list[Any]:
    """Return every value that the field allows, or an empty list if there are too many to list."""
    choices: list[Any] = []
    for part in _variants(field):
        low = part.get("minimum", part.get("exclusiveMinimum", float("-inf")) + 1)
        high = part.get("maximum", part.get("exclusiveMaximum", float("inf")) - 1)
        if "enum" in part or "const" in part:
            choices += part.get("enum") or [part.get("const")]
        elif part.get("type") == "boolean":
            choices += [True, False]
        elif part.get("type") == "integer" and high - low < _MOST_CONSTANTS:
            choices += range(int(low), int(high) + 1)
        else:
            return []
    return choices


def guess(field: Schema, number: int) -> Any:
    if choices := choices_of(field):
        return choices[number % len(choices)]
    low = math.ceil(field.get("minimum", 0))
    by_kind = {"string": ["0", "yes", "a"][number], "integer": low + number, "number": low + number, "array": []}
    return next((value for kind, value in by_kind.items() if kind in kinds_of(field)), {})


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _one_value(text: str, field: Schema) -> Any:
    """Return the single choice or number that `text` names. Raises `Mistake` if it names none or several."""
    choices = {_spelled(choice): choice for choice in choices_of(field)}
    if text in choices:
        return choices[text]
    if choices and not kinds_of(field) <= {"integer", "number"}:
        folded = {spelling.casefold(): choice for spelling, choice in choices.items()}
        longest_first = "|".join(map(re.escape, sorted(folded, key=len, reverse=True)))
        named = set(re.findall(rf"(?<!\w)(?:{longest_first})(?!\w)", text.casefold()))
        if len(named) != 1:
            raise Mistake("name exactly one of: " + ", ".join(choices))
        return folded[named.pop()]
    numbers = set(re.findall(r"(?<![\w.])-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?(?!\w)", text))
    if len(numbers) != 1 or len(number := numbers.pop()) > 100:
        raise Mistake("give exactly one number")
    return int(number) if number.lstrip("-").isdigit() else float(number)


def json_objects(text: str, tries: int) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """The outermost JSON objects in `text`, each after its start and its end. It looks in `tries` places."""
    end = 0
    for _ in range(tries):
        if (start := text.find("{", end)) < 0:
            return
        try:
            found, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            end = start + 1
        else:
            yield start, end, found
