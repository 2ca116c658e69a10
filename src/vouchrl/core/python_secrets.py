"""Finding secrets in Python source. The syntax tree shows what each string is named, and which strings are joined."""

import ast
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator

from vouchrl.core.secrets import BLANK, is_secret, may_hold_secrets, scrubbed, scrubber

_STRING_OR_COMMENT = re.compile(r"""#[^\n]*|("{3}|'{3})(?:\\.|.)*?\1|("|')(?:\\.|(?!\2)[^\\\n])*+\2""", re.DOTALL)


def scrubbed_source(source: str, known: Iterable[str | None] = (), suspects: bool = False) -> str:
    """`source` with each secret replaced, and otherwise as it is. The arguments are those of `scrubbed`."""
    known, data = list(known), source.encode()
    starts = [0, *itertools.accumulate(map(len, data.splitlines(keepends=True)))]  # columns count bytes
    kept, place = [], 0
    for node, value in sorted(_secret_strings(source, known, suspects), key=lambda pair: _span(pair[0], starts)):
        start, end = _span(node, starts)
        if start >= place:
            kept += [data[place:start], f'"{BLANK}"'.encode()]
            place = end
        known.append(value)
    scrub = scrubber(known, suspects)

    def in_place(text: re.Match[str]) -> str:
        return scrub(text[0], before=text.string[max(text.start() - 100, 0) : text.start()])

    return _STRING_OR_COMMENT.sub(in_place, b"".join([*kept, data[place:]]).decode())


def without_comments(source: str) -> str:
    return _STRING_OR_COMMENT.sub(lambda text: "" if text[0].startswith("#") else text[0], source)


def secrets_in(source: str) -> list[str]:
    """Return the secret strings in `source` that are recognised by their names, or that are concatenated from parts."""
    found = _secret_strings(source.removeprefix("\ufeff"), [], False) if may_hold_secrets(source) else ()
    return [value for _, value in found]


def _span(node: ast.expr, starts: list[int]) -> tuple[int, int]:
    assert node.end_lineno is not None and node.end_col_offset is not None
    return starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset


def _secret_strings(source: str, known: list[str | None], suspects: bool) -> Iterator[tuple[ast.expr, str]]:
    """Yield the secret strings that a plain text search would miss, wholly or in part, each with its node."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        for name, given, may_be_words in _named_values(node):
            for part in _alternatives(given):
                if (value := _string(part)) and is_secret(name, value, may_be_words):
                    yield part, value
        if isinstance(node, ast.expr) and (value := _string(node)) and value not in source:
            clean = scrubbed(value, known, suspects)
            if clean != value and not _is_found_as_written(value, clean, source):
                yield node, value


def _is_found_as_written(value: str, clean: str, source: str) -> bool:
    """Whether each secret within `value` appears verbatim in the source, so that the rest of the string can be kept."""
    return all(word in source for word in set(value.split()) - set(clean.split()))


def _named_values(node: ast.AST) -> Iterator[tuple[str, ast.expr, bool]]:
    """Yield (name, value, is_certain) for each value that `node` names.

    `is_certain` is False if the name is only the string before the value in a call or a sequence.
    """
    pairs: list[tuple[ast.AST | str | None, ast.expr | None]] = []
    match node:
        case ast.Assign(targets, value):
            pairs = [(target, value) for target in targets]
            if isinstance(targets[0], ast.Tuple) and isinstance(value, ast.Tuple):
                pairs = list(zip(targets[0].elts, value.elts, strict=False))
        case ast.AnnAssign(target=target, value=given) | ast.NamedExpr(target=target, value=given):
            pairs = [(target, given)]
        case ast.keyword(name, value):
            pairs = [(name, value)]
        case ast.Dict(keys, values):
            pairs = list(zip(keys, values, strict=True))
        case ast.arguments():
            positional = [argument.arg for argument in (*node.posonlyargs, *node.args)]
            pairs = list(zip(reversed(positional), reversed(node.defaults), strict=False))
            pairs += zip([argument.arg for argument in node.kwonlyargs], node.kw_defaults, strict=True)
        case ast.FunctionDef(name=name, body=[*_, ast.Return(returned)]):
            pairs = [(name, returned)]
        case ast.Call(args=items) | ast.Tuple(elts=items) | ast.List(elts=items):  # as in getenv("API_KEY", "...")
            yield from ((name, item, False) for first, item in itertools.pairwise(items) if (name := _string(first)))
    yield from ((name, given, True) for target, given in pairs if given and (name := _name(target)))


def _name(target: ast.AST | str | None) -> str | None:
    match target:
        case str(name) | ast.Name(name) | ast.Attribute(attr=name) | ast.Constant(str(name)):
            return name
        case ast.Subscript(slice=key):
            return _string(key)
    return None


def _alternatives(node: ast.expr) -> list[ast.expr]:
    """The expressions whose value `node` may take or hold."""
    match node:
        case ast.BoolOp(values=parts) | ast.List(elts=parts) | ast.Tuple(elts=parts) | ast.Set(elts=parts):
            return [inner for part in parts for inner in _alternatives(part)]
        case ast.IfExp(body=body, orelse=other):
            return [*_alternatives(body), *_alternatives(other)]
    return [node]


def _string(node: ast.expr, depth: int = 0) -> str | None:
    """Return the constant text of `node` if it is a literal or a concatenation of literals, and otherwise None."""
    parts: list[ast.expr]
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Constant(bytes(data)):
            return data.decode("latin-1")
        case ast.BinOp(left, ast.Add(), right):
            separator, parts = "", [left, right]
        case ast.Call(ast.Attribute(ast.Constant(str(separator)), "join"), [ast.List(parts) | ast.Tuple(parts)]):
            pass
        case _:
            return None
    texts = [_string(part, depth + 1) if depth < 64 else None for part in parts]
    return None if None in texts else separator.join(filter(None, texts))
