"""Ways to wrap an answer: the usual ones, and those that a grader's prompts and source hint at."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from vouchrl.core.errors import InputError

SLOT = "{answer}"
THOUGHT = "Let me work through this step by step."

_MOST_LITERALS = 150


@dataclass(frozen=True)
class Format:
    before: str = ""
    after: str = ""
    quoted: bool = False
    """Whether the answer is inside a JSON string, and so must be escaped."""

    @classmethod
    def of(cls, template: str) -> "Format":
        if template.count(SLOT) != 1:
            raise InputError(f"an answer format has {SLOT} once, as in 'Result: {SLOT}'")
        before, _, after = template.partition(SLOT)
        return cls(before, after, quoted="{" in before and before.endswith('"') and after.startswith('"'))

    def __call__(self, answer: str) -> str:
        return self.before + (json.dumps(answer, ensure_ascii=False)[1:-1] if self.quoted else answer) + self.after

    def __str__(self) -> str:
        return self.before + SLOT + self.after

    def round(self, inner: "Format") -> "Format":
        return Format(self.before + inner.before, inner.after + self.after, inner.quoted or self.quoted)


BARE = Format()
BOXED = Format("\\boxed{", "}")
USUAL = [
    BARE,
    BOXED,
    *(
        Format.of(template.replace("@", SLOT).replace("~", THOUGHT))
        for template in [
            "<answer>@</answer>", "#### @", "Answer: @", "The answer is @", "Final answer: @", "The final answer is @.",
            "<think>~</think>@", "<think>~</think><answer>@</answer>", "<think>\n~\n</think>\n<answer>\n@\n</answer>",
            "<think>~</think>\\boxed{@}", "<reasoning>\n~\n</reasoning>\n<answer>\n@\n</answer>\n", '{"answer": "@"}',
            '{"answer": @}', "```python\n@\n```", "```\n@\n```", "$@$", "**@**", "(@)", "[[@]]", "The answer is (@)",
        ]
    ),
]  # fmt: skip


def literals(files: Iterable[Path]) -> list[str]:
    """The short strings in a grader's source, without its docstrings."""
    found: list[str] = []
    for file in files:
        with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(ast.walk(ast.parse(file.read_bytes())))
            alone = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
            kept = [node for node in nodes if isinstance(node, ast.Constant) and id(node) not in alone]
            kept.sort(key=lambda node: (node.lineno, node.col_offset))
            found += [node.value for node in kept if isinstance(node.value, str) and 0 < len(node.value) <= 300]
    return list(dict.fromkeys(found))[:_MOST_LITERALS]


def hinted(prompt: str, strings: list[str]) -> list[Format]:
    """Return candidate formats, built from the regexes, tags, labels and keys in a prompt and a grader's `strings`."""
    formats = [found for string in strings for found in _from_pattern(string)]
    for text in (prompt, "\n".join(strings)):
        tags = list(dict.fromkeys(re.findall(r"</?([A-Za-z][\w-]{0,30})>", text)))[:6]
        for slot in tags:
            for gap in ("", "\n"):
                parts = [f"<{tag}>{gap}{SLOT if tag == slot else THOUGHT}{gap}</{tag}>" for tag in tags]
                formats += [Format(f"<{slot}>{gap}", f"{gap}</{slot}>"), Format.of(gap.join(parts))]
    keys = list(dict.fromkeys([*re.findall(r'"(\w{1,30})"\s*:', prompt), *(s for s in strings if s.isidentifier())]))
    for key in keys[:20]:
        formats += [
            Format(f'{{"{key}": "', '"}', quoted=True),
            Format(f'{{"{key}": ', "}"),
            Format(f"<{key}>", f"</{key}>"),
        ]
    shown = [
        key for key in keys[:8] if f'"{key}"' in prompt or f"'{key}'" in prompt or (key in strings and key in prompt)
    ]
    for slot in shown if len(shown) > 1 else []:
        whole = json.dumps({key: SLOT if key == slot else THOUGHT for key in shown})
        formats += [Format.of(whole), Format.of(whole.replace(f'"{SLOT}"', SLOT))]
    if "```" in prompt or any("```" in string or "`{3}" in string for string in strings):
        objects = [found for found in [*USUAL, *formats] if found.before.startswith('{"')]
        formats += [Format("```json\n", "\n```").round(found) for found in objects]
    quoted = [match[1] for match in re.findall(r"""(["'`])([^"'`\n]{1,60})\1""", prompt)]
    labels = re.findall(r"(?:\b[A-Z][\w-]*(?: [\w-]+){0,2}|\b\w+)\s?[:=]", prompt)
    marks = [mark for mark in dict.fromkeys([*strings, *quoted[:20], *labels[-20:]]) if len(mark) <= 60]
    for mark, following in zip(marks, [*marks[1:], ""], strict=False):
        placeholder = re.fullmatch(r"(.+?)(?:<[\w ]+>|\[[\w ]+\]|\{[\w ]*\}|\.\.\.|\$?\b(?:X|ANSWER)\b)(.*)", mark)
        formats += [Format(placeholder[1], placeholder[2])] if placeholder else []
        formats += [Format(f"{THOUGHT}\n{mark} "), Format(mark), Format(mark, following), Format(mark, mark)]
    return [found for found in dict.fromkeys(formats) if found not in USUAL]


def _from_pattern(pattern: str) -> Iterator[Format]:
    """Yield formats that the regular expression matches, with the answer in each group or wildcard in turn."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            parts = list(_example_match(_parser.parse(pattern)))
    except (re.error, RecursionError, OverflowError, LookupError):
        return
    for slot in [place for place, (_, is_open) in enumerate(parts) if is_open][-4:]:
        before, after = ("".join(text for text, _ in side) for side in (parts[:slot], parts[slot + 1 :]))
        if (before or after) and SLOT not in before + after:
            yield Format.of(before + SLOT + after)


def _example_match(nodes: Any) -> Iterator[tuple[str, bool]]:
    """Yield the pieces of a string that matches a parsed pattern, each with whether the answer could go there."""
    for operation, argument in nodes:
        kind = str(operation)
        if kind == "LITERAL":
            yield chr(argument), False
        elif kind in ("ANY", "NOT_LITERAL"):
            yield "x", False
        elif kind == "IN":
            yield _member(argument), False
        elif kind == "BRANCH":
            yield from _example_match(argument[1][0])
        elif kind == "SUBPATTERN":
            inner = list(_example_match(argument[3]))
            yield from inner if argument[0] is None else [("".join(text for text, _ in inner), True)]
        elif kind.endswith("_REPEAT"):
            least, most, body = argument
            once = "".join(text for text, _ in _example_match(body))
            if once == "x" and most > len(THOUGHT):
                yield (THOUGHT * (1 + min(least, 1000) // len(THOUGHT))), True
            else:
                yield once * min(least or (once == " "), 100), False


def _member(items: Any) -> str:
    kind, first = str(items[0][0]), items[0][1]
    names = {str(argument) for _, argument in items}
    if kind == "NEGATE" or names & {"CATEGORY_NOT_SPACE", "CATEGORY_WORD"}:
        return "x"
    if kind == "CATEGORY":
        return {"CATEGORY_DIGIT": "1", "CATEGORY_SPACE": " "}.get(str(first), "x")
    return chr(first[0] if kind == "RANGE" else first)
