"""Approximate parsing of Lean source, used only to assemble files. Lean itself decides what is proved."""

import re
from dataclasses import dataclass

NAME = r"(?:«[^»\n]*»|[^\s:({\[⦃.«])+(?:\.(?:«[^»\n]*»|[^\s:({\[⦃.«])+)*"
_MODIFIERS = r"(?:(?:@\[[^\n]*?\]|private|protected|public|noncomputable|nonrec|partial|unsafe)\s+)*"
_START = r"^[ \t]*(?:(?:open|set_option|variable|omit|include) [^\n]{1,300}? in )*"
THEOREM = re.compile(rf"{_START}{_MODIFIERS}(?:theorem|lemma)\s+(?P<name>{NAME})", re.MULTILINE)
DECLARATION = re.compile(
    rf"{_START}{_MODIFIERS}(?P<kind>theorem|lemma|def|abbrev|opaque|axiom|structure|class|inductive|instance|namespace)"
    rf"\s+(?P<name>{NAME})",
    re.MULTILINE,
)

_HIDDEN = re.compile(
    r"""--[^\n]*|/-|(?<![\w'])r(#*)"|"(?:[^"\\]|\\.)*+"?|(?<![\w'])'(?:[^'\\\n]|\\[^'\n]*|\\')\'""", re.S
)
_IMPORT = re.compile(r"\s*(?:module\b|prelude\b|(?:public\s+)?(?:meta\s+)?import\s+(?:all\s+)?(" + NAME + "))")
_OPENING, _CLOSING = "([{⟨⦃", ")]}⟩⦄"


def blanked(text: str) -> str:
    """Replace comments with spaces and strings with underscores, keeping every other character at its offset."""
    parts, place = [], 0
    while found := _HIDDEN.search(text, place):
        start, end = found.span()
        if found[0] == "/-":
            end = _comment_end(text, end)
        elif found[1] is not None:
            closing = text.find('"' + found[1], end)
            end = len(text) if closing < 0 else closing + 1 + len(found[1])
        filler = " " if found[0].startswith(("--", "/-")) else "_"
        parts += [text[place:start], re.sub(r"[^\n]", filler, text[start:end])]
        place = end
    return "".join([*parts, text[place:]])


def _comment_end(text: str, place: int) -> int:
    depth = 1
    for mark in re.compile(r"/-|-/").finditer(text, place):
        depth += 1 if mark[0] == "/-" else -1
        if not depth:
            return mark.end()
    return len(text)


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
        is_doc = line.startswith("/--") and not plain[:3].strip()
        if is_doc or (re.match(r"[a-z@#]", plain) and not goes_on):
            cuts += [] if is_prefix else [place]
            is_prefix = (is_doc and not plain.strip()) or bool(re.fullmatch(rf"{_MODIFIERS}|.* in\s+", f"{plain} "))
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
    """The name of the last theorem."""
    preamble: str
    """The text before that theorem."""
    opening: str
    """The whole text up to that theorem's proof."""

    @classmethod
    def of(cls, text: str) -> "Statement":
        text = with_named_example(text.removeprefix("\ufeff"))
        code = blanked(text)
        # Proof-completion data sets end their statements this way.
        if unfinished := re.search(r":=(\s*by)?\s*\Z", code):
            text = text[: unfinished.start()] + ":= by sorry\n"
            code = blanked(text)
        sorries = list(re.finditer(r":=\s*(by\s+)?sorry\b", code))
        theorems = list(THEOREM.finditer(code, 0, sorries[-1].start() if sorries else len(code)))
        imports = tuple(dict.fromkeys(header(text)[0]))
        if not theorems:
            return cls(text, imports, None, text, text)
        before = commands(text[: theorems[-1].end()])
        # An `open X in` before the theorem must still apply to it if helpers are inserted in between.
        scopes = re.findall(r"\b((?:open|set_option|variable) .*?) in\s", blanked(before[-1]))
        preamble = "".join(before[:-1]) + "".join(f"{scope}\n" for scope in scopes)
        end = sorries[-1].start() if sorries else proof_start(text, theorems[-1].end())
        return cls(text, imports, theorems[-1]["name"], preamble, text[:end])


EXAMPLE_NAME = "the_example"


def with_named_example(text: str) -> str:
    """Turn the last `example` into a named theorem if there is no theorem to prove, since Lean discards examples."""
    code = blanked(text)
    examples = list(re.finditer(r"^example\b", code, re.MULTILINE))
    has_own = any(re.search(r"\bsorry\b", part) and THEOREM.search(part) for part in commands(code))
    if not examples or has_own or THEOREM.search(code, examples[-1].end()):
        return text
    return f"{text[: examples[-1].start()]}theorem {EXAMPLE_NAME}{text[examples[-1].end() :]}"
