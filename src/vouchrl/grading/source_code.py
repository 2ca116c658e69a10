"""The source of a user's functions and modules, without comments and layout."""

import ast
import contextlib
import functools
import importlib.util
import itertools
import site
import sysconfig
import types
from importlib.machinery import PathFinder
from pathlib import Path

from vouchrl.core.python_secrets import scrubbed_source
from vouchrl.grading.definitions import syntax_of


@functools.cache
def library_folders() -> tuple[str, ...]:
    return (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


@functools.cache
def source_of(code: types.CodeType) -> str | None:
    """Return a function's normalised source. It is cached, since the file may be edited during the run."""
    if (node := syntax_of(code)) is None:
        return None
    if not isinstance(node, ast.Lambda):
        node.decorator_list = []  # a decorator is bound through the wrapper that it made
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)  # defaults are bound as values
    return ast.unparse(node)


@functools.cache
def _module_source(name: str, package: str | None) -> str:
    """Return the normalised source of one of the user's modules without importing it, or "" for any other module."""
    spec, path = None, None
    with contextlib.suppress(ImportError, OSError, SyntaxError, ValueError):
        for part in itertools.accumulate(importlib.util.resolve_name(name, package).split("."), "{}.{}".format):
            if part.partition(".")[0] == "vouchrl" or not (spec := PathFinder.find_spec(part.rpartition(".")[2], path)):
                return ""
            path = list(spec.submodule_search_locations or [])
        if spec and spec.origin and spec.origin.endswith(".py") and not spec.origin.startswith(library_folders()):
            return scrubbed_source(ast.unparse(ast.parse(Path(spec.origin).read_bytes())))
    return ""


def late_imports(source: str, package: str | None) -> dict[str, str]:
    """The source of each of the user's modules that a function imports as it runs."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = "." * node.level + (node.module or "")
            names += [base, *(base + "." * bool(node.module) + alias.name for alias in node.names)]
    return {name: text for name in names if (text := _module_source(name, package))}
