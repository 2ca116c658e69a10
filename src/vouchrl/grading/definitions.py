"""Writing out a grader that is a Python object as a module, with the helpers and constants that it uses.

The script that defines such a grader also starts training, so it cannot simply be imported for regrading.
"""

import ast
import dis
import functools
import inspect
import re
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from vouchrl.grading.first_release import first_class

STATE_ATTRIBUTE = "_vouchrl_state"
"""Where `stateful` keeps its names on a grader."""

_MUTATORS = {"add", "append", "clear", "extend", "insert", "pop", "setdefault", "update"}


@dataclass
class Definition:
    statements: list[str] = field(default_factory=list)
    is_complete: bool = True
    format_1: list[str] = field(default_factory=list)
    """The statements that a format 1 plan is bound to. They must not change, or those runs could not be resumed."""
    guessed_state: list[str] = field(default_factory=list)
    """The values that format 1 leaves out because the grader might mutate them."""

    @property
    def module(self) -> str | None:
        """Source that defines the grader as `grader`, if all that it uses can be written down."""
        return (
            "\n\n".join(["from __future__ import annotations", *self.statements]) + "\n" if self.is_complete else None
        )


def define(grader: Any, is_secret: Any) -> Definition:
    """Build the definition of `grader`. `is_secret(name)` says whether the value of that name must be left out."""
    return _Walk(is_secret).of(grader)


class _Walk:
    def __init__(self, is_secret: Any) -> None:
        self._definition, self._is_secret = Definition(), is_secret
        self._seen: dict[str, Any] = {}
        self._home: str | None = None

    def of(self, grader: Any) -> Definition:
        self._value("grader", grader, is_state=False)
        return self._definition

    def _add(self, statement: str, bind: bool = True) -> None:
        self._definition.statements.append(statement)
        if bind:
            self._definition.format_1.append(statement)

    def _value(self, name: str, value: Any, is_state: bool) -> None:
        if name in self._seen:
            self._definition.is_complete &= self._seen[name] is value
            return
        self._seen[name] = value
        if self._is_secret(name):
            self._definition.is_complete = False
        elif (text := _literal(value)) is not None:
            is_place = isinstance(value, str) and ("://" in value or value.startswith(("/", "./", "~/")))
            self._definition.is_complete &= not is_place
            self._definition.guessed_state += [name] * is_state
            self._add(f"{name} = {text}", bind=not is_state and not is_place)
        elif isinstance(value, types.ModuleType):
            self._add(f"import {value.__name__} as {name}")
        elif isinstance(value, re.Pattern):
            self._add(f"{name} = __import__('re').compile({value.pattern!r}, {value.flags})")
        elif isinstance(value, functools.partial):
            self._partial(name, value)
        elif inspect.isfunction(inner := inspect.unwrap(value)) and self._home in (None, inner.__module__):
            self._function(name, inner)
        elif _is_importable(value):
            self._add(f"from {value.__module__} import {value.__name__} as {name}")
        else:
            self._object(name, value)

    def _partial(self, name: str, value: "functools.partial[Any]") -> None:
        self._value(f"{name}_function", value.func, is_state=False)
        given: dict[Any, Any] = {**dict(enumerate(value.args)), **value.keywords}
        for key, argument in given.items():
            self._value(f"{name}_{key}", argument, is_state=False)
        arguments = "".join(f", {key}={name}_{key}" if isinstance(key, str) else f", {name}_{key}" for key in given)
        self._add(f"{name} = __import__('functools').partial({name}_function{arguments})")

    def _function(self, name: str, function: Any) -> None:
        self._home = function.__module__
        instructions = [step for code in code_objects(function.__code__) for step in dis.get_instructions(code)]
        stored = {step.argval for step in instructions if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        mutates = any(step.opname == "STORE_SUBSCR" or str(step.argval) in _MUTATORS for step in instructions)
        loaded = [step.argval for step in instructions if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        used = {key: function.__globals__[key] for key in loaded if key in function.__globals__}
        used |= inspect.getclosurevars(function).nonlocals
        self._definition.is_complete &= stored.isdisjoint(used)
        for key, value in used.items():
            self._value(key, value, is_state=key in stored or (mutates and isinstance(value, list | dict | set)))
        if (node := syntax_of(function.__code__)) is None:  # typed at a prompt, where no source is kept
            self._definition.is_complete = False
            self._definition.format_1.append(repr([(s.opname, _literal(s.argval)) for s in instructions]))
            return
        for key, parameter in inspect.signature(function).parameters.items():
            if parameter.default is not parameter.empty:
                self._value(f"{name}_{key}", parameter.default, is_state=isinstance(parameter.default, list | dict))
        self._add(_assignment(name, node))

    def _object(self, name: str, value: Any) -> None:
        """An instance cannot be written down, but its class's code and its settings can still be bound."""
        self._definition.is_complete = False
        owner = value.__self__ if inspect.ismethod(value) else value
        kind = owner if inspect.isclass(owner) else type(owner)
        self._definition.format_1.append(f"{name}: {kind.__name__}.{getattr(value, '__name__', '')}")
        if self._home not in (None, kind.__module__):
            return
        self._home = kind.__module__
        methods = {key: member for key, member in vars(first_class(kind)).items() if inspect.isfunction(member)}
        later = [member.__code__ for key, member in methods.items() if key != "__init__"]
        steps = [step for code in later for step in dis.get_instructions(code)]
        stored = {step.argval for step in steps if step.opname == "STORE_ATTR"}
        for key, member in {**methods, **getattr(owner, "__dict__", {})}.items():
            if key in methods or (isinstance(member, str | int | float | tuple) and key != STATE_ATTRIBUTE):
                self._value(f"{name}_{key}", member, is_state=key in stored)


def code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


def _literal(value: Any, depth: int = 0) -> str | None:
    """Source for plain data, the same in every process."""
    if value is None or type(value) in (bool, int, str, bytes):
        return repr(value)
    if type(value) is float:
        return f"float('{value}')"
    if type(value) not in (list, tuple, set, frozenset, dict) or depth > 16:
        return None
    parts = [_literal(item, depth + 1) for item in (value.items() if type(value) is dict else value)]
    texts = [part for part in parts if part is not None]
    ordered = sorted(texts) if isinstance(value, set | frozenset) else texts
    return f"{type(value).__name__}([{', '.join(ordered)}])" if len(texts) == len(parts) else None


def _is_importable(value: Any) -> bool:
    module = getattr(value, "__module__", None)
    name = getattr(value, "__name__", None)
    return (
        module != "__main__" and isinstance(name, str) and getattr(sys.modules.get(module or ""), name, None) is value
    )


def syntax_of(code: types.CodeType) -> ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | None:
    try:
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        return None
    places = {(line, column) for line, _, column, _ in code.co_positions()}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda) and code.co_name == "<lambda>" and node.lineno == code.co_firstlineno:
            if any((getattr(n, "lineno", 0), getattr(n, "col_offset", 0)) in places for n in ast.walk(node.body)):
                return node
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = min(part.lineno for part in [node, *node.decorator_list])
            if (node.name, first_line) == (code.co_name, code.co_firstlineno):
                return node
    return None


def _assignment(name: str, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> str:
    """`node` as a statement that binds `name`, with its defaults taken from the values that were written before it."""
    signature = node.args
    positional = [*signature.posonlyargs, *signature.args]
    with_default = positional[len(positional) - len(signature.defaults) :]
    signature.defaults = [ast.Name(f"{name}_{argument.arg}") for argument in with_default]
    signature.kw_defaults = [
        default and ast.Name(f"{name}_{argument.arg}")
        for argument, default in zip(signature.kwonlyargs, signature.kw_defaults, strict=True)
    ]
    if isinstance(node, ast.Lambda):
        return f"{name} = {ast.unparse(node)}"
    node.decorator_list, node.name = [], name
    return ast.unparse(node)
