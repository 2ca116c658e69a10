"""NeMo Gym's rows and replies, which have the form of OpenAI's Responses API."""

import json
import re
from collections.abc import Sequence
from typing import Any

from vouchrl.core.episode import Message, Prompt
from vouchrl.core.prompts import as_text, prompt_cell
from vouchrl.core.tables import Row, cell
from vouchrl.gym.rows import opening_prompt
from vouchrl.gym.tools import Call, Toolbox
from vouchrl.gym.views import field_names

PARAMETERS = "responses_create_params"

_ROUTES = ("verify", "seed_session", "close_session", "aggregate_metrics", "mcp", ".", "..")
_REFERENCES = (
    r"(expected|gold|correct|reference|ground_truth)_(answer|output|response)s?|ground_truth|answers?|solution|target|label",
    r"(expected|gold|golden|correct|reference)(_\w+)?|\w+_answer",
)


def parameters_of(row: Row) -> dict[str, Any]:
    """The row's request to a model. A row with only a `prompt` gets one. Raises `ValueError` if it has neither."""
    found = row.get(PARAMETERS) or ({"input": prompt_cell(row["prompt"])} if row.get("prompt") else None)
    found = json.loads(found) if isinstance(found, str) else found
    if not isinstance(found, dict) or not isinstance(found.get("input"), str | list) or not found["input"]:
        raise ValueError(f"it has no {PARAMETERS}.input, and no prompt")
    return found


def check(row: Row) -> None:
    """Raise `ValueError` or `TypeError` if the row cannot be sent, or its tools cannot be offered."""
    json.dumps(row, allow_nan=False)
    messages_of(row, drops_media=True)
    toolbox_of(row)


def messages_of(row: Row, *, drops_media: bool = False) -> list[Message]:
    """The row's prompt. Earlier calls and their results become text. Raises `ValueError` for what is not text."""
    parameters = parameters_of(row)
    items = [{"role": "user", "content": given}] if isinstance(given := parameters["input"], str) else given
    messages = (
        [{"role": "system", "content": as_text(parameters["instructions"])}] if parameters.get("instructions") else []
    )
    for item in items:
        kind = (item.get("type") or "message") if isinstance(item, dict) else "value that is no object"
        if kind == "message" and isinstance(role := item.get("role"), str):
            content = _text_of(item.get("content") or "", drops_media)
            messages.append({"role": "system" if role == "developer" else role, "content": content})
        elif kind == "function_call":
            call = f'{{"tool_name": {json.dumps(item.get("name"))}, "arguments": {as_text(item.get("arguments"))}}}'
            messages.append({"role": "assistant", "content": call})
        elif kind == "function_call_output":
            messages.append({"role": "user", "content": _text_of(item.get("output") or "", drops_media)})
        elif kind != "reasoning":
            raise ValueError(f"its input has a {kind}, which cannot be shown as text")
    if not messages:
        raise ValueError("its input has no message")
    return messages


def prompt_of(template: Prompt | None, row: Row) -> list[Message]:
    """The row's own messages, or a `template` in which the last of them is `{observation}`."""
    messages = messages_of(row)
    return opening_prompt(template, row, messages[-1]["content"]) if template else messages


def reply_of(response: dict[str, Any]) -> str:
    """A rollout's calls and text, as one reply. Raises `ValueError` for what is not text."""
    items = [{"role": "user"}, *(response.get("output") or [])]  # so that a rollout of reasoning alone is empty
    messages = messages_of({PARAMETERS: {"input": items}}, drops_media=True)
    return "\n".join(message["content"] for message in messages if message["role"] == "assistant")


def _text_of(content: Any, drops_media: bool) -> str:
    if not isinstance(content, list):
        return as_text(content)
    texts = [part["text"] for part in content if isinstance(part, dict) and isinstance(part.get("text"), str)]
    if len(texts) < len(content) and not drops_media:
        raise ValueError("its input has an image, a sound or a file, and only text can be trained on")
    return "\n".join(texts)


def toolbox_of(row: Row) -> Toolbox:
    """Raises `ValueError` for a tool that is no function, or that would reach one of the server's own routes."""
    listed = [tool.get("function") or tool for tool in parameters_of(row).get("tools") or [] if isinstance(tool, dict)]
    tools = [
        {"name": tool["name"], "description": tool.get("description") or "", "input_schema": schema}
        for tool in listed
        if isinstance(tool, dict)
        and isinstance(tool.get("name"), str)
        and isinstance(schema := tool.get("parameters") or {}, dict)
    ]
    if len(tools) < len(parameters_of(row).get("tools") or []):
        raise ValueError("each of its tools has to be a function, with a name and an object of parameters")
    if taken := [tool["name"] for tool in tools if tool["name"] in _ROUTES]:
        raise ValueError(f"its tool {taken[0]!r} has the name of one of the server's own routes")
    return Toolbox(tools)


def reference_columns(rows: Sequence[Row]) -> list[str]:
    """The columns, nested ones too, that may hold the right reply. The likeliest comes first."""
    own = [{name: value for name, value in row.items() if name != PARAMETERS} for row in rows[:64]]
    names = dict.fromkeys(name for row in own for name in [*row, *field_names(row)] if cell(row, name) is not None)
    found = [name for kind in _REFERENCES for name in names if re.fullmatch(kind, name.rpartition(".")[2], re.I)]
    return list(dict.fromkeys(found))


def said(text: str, place: int, reasoning: str | None = None) -> list[dict[str, Any]]:
    """The items of a reply's text. `place` is how many items come before them."""
    thought = {
        "type": "reasoning",
        "id": f"reasoning_{place}",
        "summary": [{"type": "summary_text", "text": reasoning}],
    }
    content = [{"type": "output_text", "text": text, "annotations": []}]
    message = {
        "type": "message",
        "id": f"message_{place}",
        "role": "assistant",
        "status": "completed",
        "content": content,
    }
    return [thought, message] if reasoning else [message]


def called(calls: Sequence[Call], results: Sequence[str], place: int) -> list[dict[str, Any]]:
    """The items of a reply's calls, followed by those of their results."""
    ids = [f"call_{place + number}" for number in range(len(calls))]
    made = [
        {"type": "function_call", "call_id": id_, "name": call["tool_name"], "arguments": json.dumps(call["arguments"])}
        for id_, call in zip(ids, calls, strict=True)
    ]
    answers = zip(ids, results, strict=True)
    return [*made, *({"type": "function_call_output", "call_id": id_, "output": text} for id_, text in answers)]
