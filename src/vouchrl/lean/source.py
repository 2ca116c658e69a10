"""Approximate parsing of Lean source, used only to assemble files. Lean itself decides what is proved."""

import functools
import re
from dataclasses import dataclass

NAME = r"(?:«[^»\n]*»|[^\s:({\[⦃.«])+(?:\.(?:«[^»\n]*»|[^\s:({\[⦃.«])+)*"
_ATTRIBUTES = r"@\[(?:[^\[\]]|\[[^\[\]]{0,300}+\]){0,300}+\]"
_MODIFIERS = rf"(?:(?:{_ATTRIBUTES}|private|protected|public|noncomputable|nonrec|partial|unsafe)\s++){{0,8}}+"
_START = r"^[ \t]*+(?>(?:open|set_option|variable|omit|include) [^\n]{1,300}? in ){0,8}+"
THEOREM = re.compile(rf"{_START}{_MODIFIERS}(?:theorem|lemma)\s+(?P<name>{NAME})", re.MULTILINE)
DECLARATION = re.compile(
    rf"{_START}{_MODIFIERS}(?P<kind>theorem|lemma|def|abbrev|opaque|axiom|structure|class|inductive|instance|namespace)"
    rf"\s+(?P<name>{NAME})",
    re.MULTILINE,
)
TARGET = re.compile(
    rf"{_START}{_MODIFIERS}(?:scoped\s+|local\s+)?(?P<kind>theorem|lemma|def|abbrev|instance)(?![\w'.])"
    rf"\s*(?P<name>{NAME})?",
    re.MULTILINE,
)
"""A declaration that a statement can leave to `sorry`. An instance may have no name."""
SORRY = re.compile(r"(?<![\w.'])(sorry|admit)(?![\w'])")

_HIDDEN = re.compile(
    r"""«[^«»\n]*+»|--[^\n]*|/-|(?<![\w'])r(#*)"|"(?:[^"\\]|\\.)*+"?|(?<![\w'])'(?:[^'\\\n]|\\[^'\n]*|\\')\'""", re.S
)
_IMPORT = re.compile(r"\s*(?:module\b|prelude\b|(?:public\s+)?(?:meta\s+)?import\s+(?:all\s+)?(" + NAME + "))")
_PREFIX = rf"{_MODIFIERS}|.* in\s+"
_AHEAD = re.compile(rf"\s{{1,2000}}+{_MODIFIERS}(?:theorem|lemma|def|abbrev|instance|example)\s")
_OPENING, _CLOSING = "([{⟨⦃", ")]}⟩⦄"


def blanked(text: str) -> str:
    """Replace comments with spaces and strings with underscores, keeping every other character at its offset."""
    parts, place = [], 0
    while found := _HIDDEN.search(text, place):
        start, end = found.span()
        if found[0] == "/-":
            end = _comment_end(text, end) or len(text)
        elif found[1] is not None:
            closing = text.find('"' + found[1], end)
            end = len(text) if closing < 0 else closing + 1 + len(found[1])
        filler = " " if found[0].startswith(("--", "/-")) else "_"
        parts += [text[place:start], found[0] if found[0][0] == "«" else re.sub(r"[^\n]", filler, text[start:end])]
        place = end
    return "".join([*parts, text[place:]])


def _comment_end(text: str, place: int) -> int | None:
    depth = 1
    for mark in re.compile(r"/-|-/").finditer(text, place):
        depth += 1 if mark[0] == "/-" else -1
        if not depth:
            return mark.end()
    return None


def end_of_comment_over(text: str, start: int, place: int) -> int | None:
    """Reading Lean from `start`, where the block comment ends that `place` is in. None if there is no such end."""
    while found := _HIDDEN.search(text, start, place):
        if (end := _comment_end(text, found.end()) if found[0] == "/-" else found.end()) is None or end > place:
            return end
        start = end
    return None


def header(text: str) -> tuple[list[str], int]:
    """The modules that `text` imports, and where its header ends."""
    code, modules, place = blanked(text), [], 0
    while found := _IMPORT.match(code, place):
        modules += [found[1]] if found[1] else []
        place = found.end()
    return modules, place


def commands(text: str) -> list[str]:
    """`text` cut before each line that starts a command. Docstrings and attributes stay with what follows them."""
    code, cuts, is_prefix, place = blanked(text), [0], False, 0
    for plain, line in zip(code.split("\n"), text.split("\n"), strict=True):
        goes_on = re.match(r"(termination_by|decreasing_by|where|deriving (?!instance)|by\b|with\b)", plain)
        margin = len(line) - len(line.lstrip())
        # Some indent the contents of a namespace. There only a declaration is surely the start of a command.
        is_start = not margin or (line[margin:] and _AHEAD.match(code, place))
        is_doc = line.startswith("/--", margin) and not plain[: margin + 3].strip()
        if is_start and (is_doc or (re.match(r"[a-z@#]", plain[margin:]) and not goes_on)):
            cuts += [] if is_prefix else [place]
            is_prefix = (is_doc and not plain.strip()) or bool(re.fullmatch(_PREFIX, f"{plain[margin:]} "))
        place += len(line) + 1
    return [text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True) if start < end]


def proof_start(text: str, declaration: int) -> int | None:
    """Return the offset at which a theorem's statement ends and its proof begins, searching from `declaration`."""
    code, depth, binders, is_matching = blanked(text), 0, 0, False
    tokens = r"[()\[\]{}⟨⟩⦃⦄]|:=|\b(?:letI?|haveI?|where|match)\b|\bfun\s*\||^[ \t]*\|(?=.*=>)"
    for token in re.compile(tokens, re.MULTILINE).finditer(code, declaration):
        word = token[0].strip()
        if word in _OPENING or word in _CLOSING:
            depth += 1 if word in _OPENING else -1
        elif depth:
            continue
        elif word == ":=" and binders:
            binders -= 1
        elif word.startswith(("let", "have")):
            binders += 1
        elif word == "match" or word.startswith("fun"):
            is_matching = True
        elif word != "|" or not is_matching:
            return token.start()
    return None


def statement_of(whole: str) -> str | None:
    """Turn a file into a statement by replacing its last theorem's proof with `sorry`. Earlier proofs are kept."""
    theorems = list(THEOREM.finditer(blanked(whole)))
    end = proof_start(whole, theorems[-1].end()) if theorems else None
    return None if end is None else f"{whole[:end]}\n  := by sorry\n"


@dataclass(frozen=True)
class Statement:
    text: str
    imports: tuple[str, ...]
    name: str | None
    """The name of the last declaration that is left to `sorry`. It is empty for an instance that has none."""
    preamble: str
    """The text before that declaration."""
    opening: str
    """The whole text up to its proof or value."""
    is_definition: bool = False
    begun: str = ""
    """The whole text as it was given, if it ends within a tactic proof. `text` then has `sorry` for all that proof."""
    margin: int = 0
    """How many spaces that declaration is indented by."""

    @classmethod
    @functools.lru_cache(maxsize=64)
    def of(cls, text: str, is_begun: bool = False) -> "Statement":
        """With `is_begun`, its last tactic proof is taken as unfinished, though it leaves something else open."""
        text = with_named_example(text.removeprefix("\ufeff"))
        text, begun = _with_sorry(text, is_begun)
        code, imports = blanked(text), tuple(dict.fromkeys(header(text)[0]))
        holes = list(SORRY.finditer(code))
        targets = list(TARGET.finditer(code, 0, holes[-1].start() if holes else len(code)))
        if not targets:
            return cls(text, imports, None, text, text)
        target = targets[-1]
        before = commands(text[: target.end()])
        # An `open X in` before the theorem must still apply to it if helpers are inserted in between.
        scopes = re.findall(r"\b((?:open|set_option|variable) .*?) in\s", blanked(before[-1]))
        preamble = "".join(before[:-1]) + "".join(f"{scope}\n" for scope in scopes)
        end, wholes = proof_start(text, target.end()), list(_WHOLE_HOLE.finditer(code, target.end()))
        if wholes and (end is None or not re.compile(r":=\s*by\b|where\b").match(code, end)):
            end = wholes[-1].start()
        is_definition = target["kind"] not in ("theorem", "lemma")
        margin = len(target[0]) - len(target[0].lstrip(" "))
        return cls(text, imports, target["name"] or "", preamble, text[:end], is_definition, begun, margin)


_WHOLE_HOLE = re.compile(r":=\s*(by\s+)?sorry\b")


def _with_sorry(text: str, is_begun: bool) -> tuple[str, str]:
    """`text` with `sorry` as its last proof, if that is left off or unfinished. Also `text` itself if it is begun."""
    code = blanked(text)
    if not (targets := list(TARGET.finditer(code))):
        return text, ""
    last, left_off = targets[-1], re.search(r":=(\s*by)?\s*\Z", code)
    start, is_theorem = proof_start(text, last.end()), last["kind"] in ("theorem", "lemma")
    is_open = any(
        SORRY.search(code, one.end(), end) and (one is last or one["kind"] in ("theorem", "lemma"))
        for one, end in zip(targets, [*(later.start() for later in targets[1:]), len(code)], strict=True)
    )
    if start is not None and re.compile(r":=\s*by\s+\S").match(code, start):
        if left_off or is_begun or (is_theorem and not is_open):
            return f"{text[:start]}:= by sorry\n", text
    elif left_off:
        return f"{text[: left_off.start()]}:= by sorry\n", ""
    elif start is None and is_theorem and not is_open:
        return f"{text.rstrip()}\n  := by sorry\n", ""
    return text, ""


EXAMPLE_NAME = "the_example"


def with_named_example(text: str, as_definition: bool = False) -> str:
    """Turn the last `example` into a named theorem if it is open or no theorem is, since Lean discards examples."""
    code = blanked(text)
    examples = list(re.finditer(r"^[ \t]*+example\b", code, re.MULTILINE))
    has_own = any(re.search(r"\bsorry\b", part) and THEOREM.search(part) for part in commands(code))
    if not examples or EXAMPLE_NAME in code or THEOREM.search(code, examples[-1].end()):
        return text
    if has_own and not re.compile(r"\bsorry\b|:=(\s*by)?\s*\Z").search(code, examples[-1].end()):
        return text
    return named_example(text, examples[-1].end(), as_definition)


def named_example(text: str, end: int, as_definition: bool) -> str:
    """`text` with a name for the example whose keyword ends at `end`."""
    keyword = "noncomputable def" if as_definition else "theorem"
    return f"{text[: end - len('example')]}{keyword} {EXAMPLE_NAME}{text[end:]}"
