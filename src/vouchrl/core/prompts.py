"""Building prompts from a recipe's template. Substituted values are never expanded as templates themselves."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from vouchrl.core.episode import Message, Prompt

_FIELD = re.compile(r"\{\{|\}\}|\{([^\W\d][\w -]*)\}")
_STRING_OR_GAP = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|(?<=\})(\s+)(?=\{)""", re.DOTALL)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def is_messages(value: Any) -> bool:
    """Whether `value` is a non-empty list of chat messages, each with text content or tool calls."""
    if not isinstance(value, list) or not value:
        return False
    return all(
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str) or bool(message.get("tool_calls")))
        for message in value
    )


def prompt_cell(value: Any, python: bool = True) -> Any:
    """Convert a table's cell to a prompt.

    A cell may hold messages serialised as JSON or, if `python`, as the Python literal that pandas writes.
    """
    if isinstance(value, str) and re.match(r"\s*\[\s*\{", value):
        with contextlib.suppress(ValueError, RecursionError):
            if is_messages(parsed := json.loads(value)):
                return parsed
        if python and is_messages(parsed := _python_literal(value)):
            value = parsed
    if is_messages(value):  # Parquet gives every message the keys of all the others
        return [{key: part for key, part in message.items() if part is not None} for message in value]
    return value


def _python_literal(text: str) -> Any:
    """Parse JSON-like data written as a Python literal, or return None.

    Missing commas between dicts are supplied, since NumPy prints arrays without them.
    """
    with (
        contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # about unknown escapes
        listed = _STRING_OR_GAP.sub(lambda found: ", " if found[1] else found[0], text.strip())
        return json.loads(json.dumps(ast.literal_eval(listed)))
    return None


def template_fields(template: Prompt) -> list[str]:
    texts = [template] if isinstance(template, str) else [message["content"] for message in template]
    return list(dict.fromkeys(name for text in texts for name in _FIELD.findall(text) if name))


def fill(template: Prompt, values: Mapping[str, Any]) -> Prompt:
    """`template` with each `{name}` replaced. `{{` and `}}` stand for single braces."""

    def substitute(text: str) -> str:
        return _FIELD.sub(lambda match: as_text(values[match[1]]) if match[1] else match[0][0], text)

    if isinstance(template, str):
        return substitute(template)
    return [{**message, "content": substitute(message["content"])} for message in template]


def with_system(prompt: Prompt, system: str | None) -> list[Message]:
    """Return `prompt` as messages, with `system` put at the start of its system message."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not system:
        return messages
    if messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{system}\n\n{messages[0]['content']}"}, *messages[1:]]
    return [{"role": "system", "content": system}, *messages]
