"""What a grader's source shows: its strings, the text that its patterns match, and whether it calls a model."""

import ast
import contextlib
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

HOLE = "\0"
"""Stands for a value that an f-string fills in."""

_MOST_LITERALS = 150
_MOST_CHOICES = 8
_CLIENTS = re.compile(
    r"\b(\w*openai|anthropic|cohere|dashscope|genai|generativeai|groq|litellm|mistralai|ollama|together|InferenceClient"
    r"|aiohttp|http\.client|httpx|requests|urllib\.request)\b"
)


class Piece(NamedTuple):
    """A piece of text that matches a part of a pattern."""

    text: str
    is_open: bool = False
    """Whether it is a group or a wildcard, so that an answer or a verdict could go there."""
    choices: tuple[str, ...] = ()
    """The alternatives that the pattern lists for it."""


class Source:
    def __init__(self, files: Iterable[Path]) -> None:
        self.files = list(files)

    @cached_property
    def _nodes(self) -> list[ast.AST]:
        found: list[ast.AST] = []
        for file in self.files:
            with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                nodes = list(ast.walk(ast.parse(file.read_bytes())))
                docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
                kept = [n for n in nodes if not (isinstance(n, ast.Constant) and id(n) in docstrings)]
                found += sorted(kept, key=lambda node: (getattr(node, "lineno", 0), getattr(node, "col_offset", 0)))
        return found

    @cached_property
    def strings(self) -> list[str]:
        """Every string but the docstrings. Each f-string is there whole too, with `HOLE` for its values."""
        found = []
        for node in self._nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                found.append(node.value)
            elif isinstance(node, ast.JoinedStr):
                found.append("".join(str(p.value) if isinstance(p, ast.Constant) else HOLE for p in node.values))
        return [string for string in dict.fromkeys(found) if string]

    @cached_property
    def literals(self) -> list[str]:
        """The first short strings."""
        return [string for string in self.strings if len(string) <= 300 and HOLE not in string][:_MOST_LITERALS]

    @cached_property
    def names(self) -> set[str]:
        """The names that it defines, uses or imports."""
        fields = (getattr(node, field, None) for node in self._nodes for field in ("id", "attr", "name", "module"))
        return {part for name in fields if isinstance(name, str) for part in name.split(".")}

    @property
    def calls_a_model(self) -> bool:
        imports = " ".join(ast.unparse(node) for node in self._nodes if isinstance(node, ast.Import | ast.ImportFrom))
        return _CLIENTS.search(imports) is not None or any("judge" in name.lower() for name in self.names)

    @property
    def limits_matches(self) -> bool:
        """Whether it counts something, or matches a reply whole, as a grader does that allows only one answer."""
        counts = any(
            isinstance(node, ast.Compare) and re.fullmatch(r"len\(.*\) (==|!=|>) 1", ast.unparse(node))
            for node in self._nodes
        )
        return counts or not self.names.isdisjoint({"count", "fullmatch"}) or any("(?!" in s for s in self.literals)


def example_match(pattern: str, filler: str) -> list[Piece]:
    """The pieces of a string that matches `pattern`, with `filler` for each wildcard. Empty if it is no pattern."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return list(_pieces(_parser.parse(pattern), filler))
    except (re.error, RecursionError, OverflowError, LookupError):
        return []


def _pieces(nodes: Any, filler: str) -> Iterator[Piece]:
    for operation, argument in nodes:
        kind = str(operation)
        if kind == "LITERAL":
            yield Piece(chr(argument))
        elif kind in ("ANY", "NOT_LITERAL"):
            yield Piece("x")
        elif kind == "IN":
            members = _members(argument)
            yield Piece(members[0], choices=members)
        elif kind == "BRANCH":
            first, *others = [list(_pieces(branch, filler)) for branch in argument[1]]
            if any(piece.is_open for piece in first):
                yield from first
            else:
                yield Piece(_joined(first), choices=tuple(map(_joined, [first, *others])))
        elif kind == "SUBPATTERN":
            inner = list(_pieces(argument[3], filler))
            spellings = map("".join, itertools.product(*(piece.choices or (piece.text,) for piece in inner)))
            choices = tuple(itertools.islice(spellings, _MOST_CHOICES))
            yield from inner if argument[0] is None else [Piece(_joined(inner), True, choices)]
        elif kind.endswith("_REPEAT"):
            least, most, body = argument
            once = _joined(inner := list(_pieces(body, filler)))
            if once == "x" and most > len(filler):
                yield Piece(filler * (1 + min(least, 1000) // len(filler)), True)
            else:
                choices = inner[0].choices if least == len(inner) == 1 else ()
                yield Piece(once * min(least or (once == " "), 100), choices=choices)


def _joined(pieces: list[Piece]) -> str:
    return "".join(piece.text for piece in pieces)


def _members(items: Any) -> tuple[str, ...]:
    """Some characters of a class: those that it lists, and the ends of its ranges."""
    if str(items[0][0]) == "NEGATE" or {str(own) for _, own in items} & {"CATEGORY_NOT_SPACE", "CATEGORY_WORD"}:
        return ("x",)
    found: list[str] = []
    for operation, argument in items:
        if str(operation) == "CATEGORY":
            found += {"CATEGORY_DIGIT": "1", "CATEGORY_SPACE": " "}.get(str(argument), "x")
        else:
            found += map(chr, argument if str(operation) == "RANGE" else [argument])
    return tuple(found)
