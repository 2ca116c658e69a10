"""Tools: offering them to a policy, finding its calls in a reply, and reading their results."""

import ast
import contextlib
import functools
import json
import re
from itertools import islice, product
from typing import Any, NamedTuple

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

from vouchrl.core.episode import Message, Tool
from vouchrl.core.errors import Fault, one_line
from vouchrl.core.prompts import as_text
from vouchrl.gym.actions import Mistake, Schema, as_functions, choices_of, guess, inlined, json_objects, kinds_of

Call = dict[str, Any]
"""A `tool_name` and its `arguments`."""

ENVELOPE = ("tool_name", "result", "tool_result", "error")
"""The fields of an observation that carry a tool's answer."""

_MOST_TRIES = 64  # places in a reply at which a call may begin or end
_MOST_CONSTANTS = 8
_ESCAPE = re.compile(r"""(\\[\\'"nrtux\n])|\\""")
_FENCE = re.compile(r"</?tool_call>|```\w*")
_MEANT_AS_A_CALL = re.compile(r'<tool_call>|"tool_name"|"name"\s*:\s*"[^"]*"\s*,\s*"arguments"')


class Reading(NamedTuple):
    """A reply without calls is final."""

    calls: list[Call]
    text: str
    """What it says beside them."""


class Toolbox:
    """Each of `tools` has a `name`, and may have a `description` and an `input_schema`, as in MCP."""

    def __init__(self, tools: list[dict[str, Any]]) -> None:
        self.tools = tools
        self._schemas: dict[str, Schema] = {tool["name"]: tool.get("input_schema") or {} for tool in tools}

    def for_template(self) -> list[Tool]:
        return as_functions(self.tools)

    def instructions(self) -> str:
        """How to call a tool, for a chat template that has no tool calls."""
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in self.for_template())
        return (
            'To call a tool, reply with one JSON object, {"tool_name": ..., "arguments": {...}}. '
            f"Any other reply is your last. The tools are:\n{listed}"
        )

    def read(self, reply: Message, in_text: bool = True) -> Reading:
        """The calls that `reply` makes, `in_text` too if it has no `tool_calls`. Raises `Mistake` for a bad one."""
        text = str(reply.get("content") or "")
        if not self.tools:
            return Reading([], text)
        if made := reply.get("tool_calls"):
            reading = Reading([_call(one["function"]["name"], one["function"].get("arguments")) for one in made], text)
        else:
            reading = (self._written_as_code(text) or _written_as_json(text)) if in_text else Reading([], text)
        if not reading.calls and _MEANT_AS_A_CALL.search(text):
            raise Mistake("the tool call cannot be read")
        for call in reading.calls:
            self._check(call)
        return reading

    def guesses(self, number: int = 0) -> list[Call]:
        """A call of each tool, with arguments that are guessed from their types."""
        return [
            _call(name, {key: guess(one, number) for key, one in self._required(name).items()})
            for name in self._schemas
        ]

    def constants(self) -> list[str]:
        """Replies for the calls whose arguments are all chosen from lists."""
        calls = (
            _call(name, dict(zip(self._required(name), values, strict=True)))
            for name in self._schemas
            for values in product(*map(choices_of, self._required(name).values()))
        )
        return [json.dumps(call) for call in islice(calls, _MOST_CONSTANTS)]

    def _parameters(self, name: str) -> dict[str, Schema]:
        listed = inlined(schema := self._schemas[name], schema.get("$defs") or {}).get("properties")
        return (
            {key: one if isinstance(one, dict) else {} for key, one in listed.items()}
            if isinstance(listed, dict)
            else {}
        )

    def _required(self, name: str) -> dict[str, Schema]:
        required = listed if isinstance(listed := self._schemas[name].get("required"), list) else []
        return {key: one for key, one in self._parameters(name).items() if key in required}

    def _check(self, call: Call) -> None:
        if not isinstance(name := call["tool_name"], str) or name not in self._schemas:
            raise Mistake(f"the tools are {one_line(', '.join(self._schemas), 160)}")
        if not isinstance(call["arguments"], dict):
            raise Mistake("the arguments of a tool are an object")
        try:
            json.dumps(call, allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, TypeError, RecursionError) as error:
            raise Mistake("the call cannot be written as JSON") from error
        validator = _validator(json.dumps(self._schemas[name]))
        with contextlib.suppress(Unresolvable):
            if validator and (problem := best_match(validator.iter_errors(call["arguments"]))):
                raise Mistake(one_line(problem.message, 160))

    def _written_as_code(self, text: str) -> Reading | None:
        """A reply that begins like `find("Ann", limit=2)`. It is parsed, and never run."""
        name, bracket, rest = text.strip().partition("(")
        if not bracket or name not in self._schemas:
            return None
        # A backslash that begins no usual escape is kept, as in LaTeX's \boxed.
        parameters, rest = self._parameters(name), _ESCAPE.sub(lambda found: found[1] or "\\\\", rest)
        for end in islice(re.finditer(r"\)", rest), _MOST_TRIES):
            with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
                node = ast.parse(f"f({rest[: end.end()]}", mode="eval").body
                if isinstance(node, ast.Call) and len(node.args) <= len(parameters):
                    given = [*zip(parameters, node.args, strict=False), *((str(k.arg), k.value) for k in node.keywords)]
                    arguments = {key: _literal(value, parameters.get(key, {})) for key, value in given}
                    return Reading([_call(name, arguments)], rest[end.end() :].strip())
        raise Mistake(f"write the call as {name}({', '.join(parameters)}), with plain values")


@functools.lru_cache(maxsize=1024)
def _validator(schema_text: str) -> Draft202012Validator | None:
    """None for a schema that is not valid, as with the type "str" of some data sets. The server then judges a call."""
    try:
        Draft202012Validator.check_schema(schema := json.loads(schema_text))
    except SchemaError:
        return None
    return Draft202012Validator(schema, registry=Registry())


def _call(name: Any, arguments: Any) -> Call:
    with contextlib.suppress(ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return {"tool_name": name, "arguments": {} if arguments is None else arguments}


def _literal(node: ast.expr, field: Schema) -> Any:
    """A word or a number needs no quotes where text is wanted."""
    wants_text = kinds_of(field) == {"string"} and not field.keys().isdisjoint(("type", "anyOf"))
    if isinstance(node, ast.Name):
        return node.id if wants_text else {"true": True, "false": False, "null": None}.get(node.id, node.id)
    value = ast.literal_eval(node)
    return str(value) if wants_text and type(value) is int else json.loads(json.dumps(value))


def _written_as_json(text: str) -> Reading:
    calls, rest, place = [], "", 0
    for start, end, found in json_objects(text, _MOST_TRIES):
        if "tool_name" in found or {"name", "arguments"} <= found.keys():
            calls.append(_call(found.get("tool_name", found.get("name")), found.get("arguments")))
            rest, place = rest + text[place:start], end
    return Reading(calls, _FENCE.sub("", rest + text[place:]).strip("[], \n") if calls else text)


def result_text(observation: dict[str, Any]) -> str:
    """What a tool answered, without the envelope of OpenEnv and MCP."""
    if error := observation.get("error"):
        return f"Error: {as_text(error.get('message', error) if isinstance(error, dict) else error)}"
    result = observation.get("result", observation.get("tool_result"))
    blocks, data = (result.get("content"), result.get("data")) if isinstance(result, dict) else (None, None)
    if not (isinstance(blocks, list) and all(isinstance(block, dict) and "type" in block for block in blocks)):
        return "" if result is None else as_text(result)
    texts = [as_text(block["text"]) if "text" in block else f"[{block['type']}]" for block in blocks]
    return "\n".join(texts) if blocks or data is None else as_text(data)


def check_result(observation: dict[str, Any], server: str, shows_errors: bool) -> None:
    """Raise `Mistake` if the server refused the call, and `Fault` if it failed at it.

    An error that a tool returns as its result is an answer like any other.
    """
    if not (error := observation.get("error")):
        return
    error = error if isinstance(error, dict) else {"error_type": "execution_error", "message": as_text(error)}
    kind, message = error.get("error_type"), one_line(str(error.get("message")), 200)
    # The SDK guesses the kind from words in the message, so FastMCP's own wording of an exception counts for more.
    has_raised = kind == "execution_error" or message.startswith("Error calling tool")
    if re.match(r"\d+ validation errors? for call\[", message) or (
        kind in ("invalid_args", "tool_not_found") and not has_raised
    ):
        raise Mistake(message)
    if not (has_raised and shows_errors):
        advice = '; if the policy is meant to read such errors, set env.tool_errors = "show"' * has_raised
        raise Fault(f"{server} failed in the tool {one_line(str(observation.get('tool_name')), 60)}: {message}{advice}")
