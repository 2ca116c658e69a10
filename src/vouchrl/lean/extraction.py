"""Extracting from a model's completion the Lean files that it may stand for."""

import re
import textwrap

from vouchrl.lean.source import DECLARATION, EXAMPLE_NAME, Statement, blanked, commands, header, with_named_example

_FENCE = re.compile(r"^(?P<lead>[^`\n]*?)(?P<fence>`{3,})[ \t]*(?P<tag>[\w+#-]*)(?: 4)?[ \t]*$")
_COMMAND = re.compile(r"^(import|open|set_option|theorem|lemma|def|abbrev|namespace|section|variable|@\[|/-[-!])", re.M)
_TACTIC = re.compile(
    r"\s*(aesop|apply|cases|constructor|decide|exact|grind|induction|intros?|linarith|nlinarith|norm_num|obtain|omega"
    r"|rcases|refine|ring|rw|simp|simp_all|sorry|unfold)(?![\w.'])"
)
"""A proof that starts with one of these is a tactic proof, so it need not also be tried as a term."""


def _blocks(text: str) -> list[str]:
    """Return the fenced blocks of Lean code.

    If the prompt opened a block, the text up to its closing fence is the first.
    """
    blocks, lines, tag, is_first = [], list[str](), None, True
    rows = text.split("\n")
    for place, row in enumerate(rows):
        fence = _FENCE.match(row) if "```" in row and len(row) < 10_000 else None
        if fence is None or "--" in fence["lead"]:
            lines.append(row)
        elif tag is not None and not fence["tag"]:
            blocks += ["\n".join([*lines, fence["lead"]])] if tag in ("", "lean", "lean4") else []
            lines, tag, is_first = [], None, False
        elif (
            is_first
            and not fence["tag"]
            and sum("```" in later for later in rows[place:]) % 2
            and _is_code(lines, fence)
        ):
            blocks.append("\n".join([*lines, fence["lead"]]))
            lines, is_first = [], False
        else:
            lines, tag, is_first = [], fence["tag"].lower(), False
    # The model ran out of tokens, or the closing fence was its stop string.
    if tag in ("", "lean", "lean4") and "".join(lines).strip():
        blocks.append("\n".join(lines))
    return blocks if blocks or "```" not in text else re.findall(r"```(?:\w+\n|lean4? )?([^`]+)```", text)


def _is_code(lines: list[str], fence: re.Match[str]) -> bool:
    before = "\n".join([*lines, fence["lead"]]).strip()
    return bool(before) and not before.endswith(":")


def _declares(code: str, name: str | None) -> bool:
    last = (name or "").rpartition(".")[2]
    return any(found["name"].rpartition(".")[2] == last for found in DECLARATION.finditer(blanked(code)))


def _has_theorem(code: str) -> bool:
    return any(found["kind"] in ("theorem", "lemma") for found in DECLARATION.finditer(blanked(code)))


def _choose_block(blocks: list[str], name: str | None) -> str:
    """Return the last block that proves the theorem, preceded by any helpers that it needs from earlier blocks.

    If no block proves it, return the last one that is neither empty nor a command such as `#check`.
    """
    declaring = [place for place, block in enumerate(blocks) if _declares(block, name)]
    if proving := [place for place in declaring if not re.search(r"\bsorry\b", blanked(blocks[place]))]:
        block = blocks[proving[-1]]
        helpers = [
            earlier[header(earlier)[1] :]
            for place, earlier in enumerate(blocks[: proving[-1]][-20:], max(proving[-1] - 20, 0))
            if place not in declaring and (found := DECLARATION.search(blanked(earlier)))
            if found["name"] in blanked(block) and not _declares(block, found["name"])
        ]
        end = header(block)[1]
        return "\n".join([block[:end], *helpers, block[end:]]) if helpers else block
    return next((block for block in reversed(blocks) if not re.match(r"\s*(#|\Z)", block)), blocks[-1])


def extract(statement: Statement, completion: str) -> str:
    """Return the code to check: a fenced block, or else the text without the prose around it."""
    text = re.sub(
        r"(<[|\uff5c][^<>\n]{1,30}[|\uff5c]>|</s>)\Z",
        "",
        completion.removeprefix("\ufeff").replace("\r\n", "\n").rstrip(),
    )
    thought, closing, after = text.rpartition("</think>")
    for part in [after, thought] if closing else [text]:
        if blocks := _blocks(part):
            return _choose_block(blocks, statement.name)
        if part.strip():
            break
    text = after if closing else text
    if tagged := re.findall(r"<(answer|proof|code)>(.*?)</\1>", text[-100_000:], re.DOTALL):
        return str(tagged[-1][1])
    first = _COMMAND.search(text) if _declares(text, statement.name) else None
    if first and re.match(r"\s*([A-Z*]|#+ )", blanked(text[: first.start()])):
        text = text[first.start() :]
    closing_words = re.search(r"\n\n[A-Z][a-z]* [a-z]+\b[^\n]*[.!]$", blanked(text), re.MULTILINE)
    return text[: closing_words.start()] if closing_words else text


def readings(statement: Statement, completion: str) -> list[str]:
    """Return the whole Lean files that the completion may stand for, the likeliest first.

    There are several if it is unclear which parts the completion expects the statement to supply.
    """
    code = extract(statement, completion)
    if statement.name == EXAMPLE_NAME:
        code = with_named_example(code)
    plain, end = blanked(code), header(code)[1]
    if not plain.strip():
        return []
    if not (end or _has_theorem(code) or _declares(code, statement.name)):
        return [f"{statement.opening}{proof}\n" for proof in _as_proofs(code, plain)]
    own = commands(code[end:] if end else textwrap.dedent(code))
    given = commands(statement.preamble[header(statement.preamble)[1] :])
    known, repeated = set(map(_words, given)), set(map(_words, own))
    first = code if end else _needed_preamble(statement, plain) + textwrap.dedent(code)
    if known <= repeated | {""} or not (end or known & repeated - {""}):
        return [first]
    # The code repeats only part of the statement's preamble, so it may rely on the rest.
    imports = "".join(f"import {module}\n" for module in dict.fromkeys([*statement.imports, *header(code)[0]]))
    return [first, "".join([imports, *given, "\n", *(command for command in own if _words(command) not in known)])]


def _words(command: str) -> str:
    return " ".join(re.sub(r"--[^\n]*|/-.*?-/", "", command, flags=re.DOTALL).split())


def _needed_preamble(statement: Statement, plain: str) -> str:
    """The statement's header and definitions, up to the first that the code declares again."""
    own = {found["name"] for found in DECLARATION.finditer(plain)}
    kept = []
    for command in commands(statement.preamble):
        declared = DECLARATION.search(blanked(command))
        is_repeated = command.startswith(("universe", "variable")) and command.strip() in plain
        if declared and declared["name"] in own:
            break
        kept += [] if is_repeated else [command]
    return "".join(kept).rstrip() + "\n\n" if kept else ""


def _as_proofs(code: str, plain: str) -> list[str]:
    if plain.lstrip().startswith((":=", "| ", "where")):
        return [f"\n  {code.lstrip()}"]
    if re.match(r"\s*by\b", plain):
        return [f":= {code.strip()}"]
    body = code.strip("\n").rstrip()
    first, _, rest = body.partition("\n")
    tactics = [textwrap.dedent(body)]
    if rest.strip() and not first[0].isspace() and all(line[:1] in ("", " ") for line in rest.split("\n")):
        tactics.append(f"{first}\n{textwrap.dedent(rest)}")  # the prompt held the first line's indentation
    term = [] if _TACTIC.match(plain) else [f":=\n{textwrap.indent(body, '  ')}"]
    return [*(f":= by\n{textwrap.indent(text, '  ')}" for text in tactics), *term]
