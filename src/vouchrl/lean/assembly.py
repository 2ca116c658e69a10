"""Making whole Lean files from a statement and the code of a completion."""

import re
import textwrap
from collections import Counter
from dataclasses import dataclass

from vouchrl.lean.source import DECLARATION, SORRY, TARGET, Statement, blanked, commands, header

_TACTIC = re.compile(
    r"\s*(aesop|apply|cases|constructor|decide|exact|grind|induction|intros?|linarith|nlinarith|norm_num|obtain|omega"
    r"|rcases|refine|ring|rw|simp|simp_all|sorry|unfold)(?![\w.'])"
)
"""A proof that starts with one of these is a tactic proof, so it need not also be tried as a term."""
_ALSO_A_TERM = re.compile(r"\b(absurd|congr|ext|funext|rfl|symm|trans|trivial)\b[^\n]*\s*\Z")
"""Each is both a tactic and a term."""


@dataclass(frozen=True)
class Reading:
    code: str
    after: str | None = None
    """If given, it is worth checking only when the readings before it have all failed at this stage."""


def as_proofs(statement: Statement, code: str) -> list[Reading]:
    """The files in which `code` is the rest of the statement's last proof, or all of it."""
    plain = blanked(code)
    if plain.lstrip().startswith("| "):
        whole = [Reading(f"\n{textwrap.indent(text, '  ')}") for text in _layouts(code)]
    elif plain.lstrip().startswith((":=", "where")):
        whole = [Reading(f"\n  {code.lstrip()}")]
    elif re.match(r"\s*by\b", plain):
        whole = [Reading(f":= {code.strip()}")]
    else:
        tactics = [Reading(f":= by\n{textwrap.indent(text, '  ')}") for text in _layouts(code)]
        body = textwrap.indent(code.strip("\n").rstrip(), "  ")
        term = Reading(f":=\n{body}", None if _may_be_both(plain) else "parse")
        whole = tactics if _TACTIC.match(plain) else [*tactics, term]
    rests = map(Reading, dict.fromkeys(_continuations(statement, code)))
    return [*rests, *(Reading(_joined(statement, proof.code), proof.after) for proof in whole)]


def _joined(statement: Statement, proof: str) -> str:
    """Lean ends a proof at a line that is no deeper than its declaration, so an indented one needs a deeper proof."""
    if statement.margin and re.search(rf"\n {{0,{statement.margin}}}\S", proof):
        proof = proof.replace("\n", "\n" + " " * statement.margin)
    return f"{statement.opening}{proof}\n"


def _may_be_both(plain: str) -> bool:
    """Whether a term may parse as tactics too, and mean something else. One step, such as `left`, may."""
    steps = re.findall(r"^\S", textwrap.dedent(plain), re.MULTILINE)
    is_one_step = len(steps) == 1 and not re.match(r"\s*(have|let|show|suffices|calc)\b", plain)
    return is_one_step or _ALSO_A_TERM.search(plain[-1000:]) is not None


def _layouts(code: str) -> list[str]:
    body = code.strip("\n").rstrip()
    first, _, rest = body.partition("\n")
    if rest.strip() and not first[0].isspace() and all(line[:1] in ("", " ") for line in rest.split("\n")):
        # The prompt may have held the first line's indentation.
        return [textwrap.dedent(body), f"{first}\n{textwrap.dedent(rest)}"]
    return [textwrap.dedent(body)]


def _continuations(statement: Statement, code: str) -> list[str]:
    """The files in which `code` goes on from where the statement's own proof stops, or fills the last gap in it."""
    text, start = statement.begun or statement.text, len(statement.opening)
    plain = blanked(text)
    if statement.begun and (first := re.compile(r":=\s*by\s+").match(plain, start)):
        last = plain.rstrip().rpartition("\n")[2]
        column = first.end() - plain.rfind("\n", 0, first.end()) - 1
        if re.search(r"(\bby|=>|·)$", last):
            column = max(column, len(last) - len(last.lstrip())) + 2
        aligned = [f"{text.rstrip()}\n{textwrap.indent(layout, ' ' * column)}\n" for layout in _layouts(code)[:1]]
        joined = f"{text}{code}\n"
        return [joined, *aligned] if code[0].isspace() or text.endswith(" ") else [*aligned, joined]
    holes = list(SORRY.finditer(plain, start))
    if not holes or re.fullmatch(r":=\s*(by\s+)?", before := plain[start : (place := holes[-1].start())]):
        return []
    fillings = _layouts(code)
    if before.rstrip().endswith((":=", "=>")):  # a term may be wanted
        fillings += [f"by\n{textwrap.indent(one, '  ')}" for one in fillings]
    margin = " " * (place - text.rfind("\n", 0, place) - 1)
    return [f"{text[:place]}{textwrap.indent(one, margin).lstrip()}{text[holes[-1].end() :]}\n" for one in fillings]


def as_files(statement: Statement, code: str) -> list[Reading]:
    """The files in which `code` declares the theorem, with whatever it leaves out of the statement."""
    (modules, end), start = header(code), header(statement.preamble)[1]
    if end and code.startswith(statement.preamble):
        return [Reading(code)]
    own, given = commands(code[end:] if end else textwrap.dedent(code)), commands(statement.preamble[start:])
    fillings = _fillings(given, own)
    known = [words for place, command in enumerate(given) if place not in fillings and (words := _words(command))]
    written = [words for command in own if (words := _words(command))]
    is_whole = set(known) <= set(written)
    supplied = f"{statement.preamble[:start]}\n" if known and is_whole else _needed_preamble(statement, blanked(code))
    first = code if end else supplied + textwrap.dedent(code)
    if first.startswith(statement.preamble) or not (end or fillings or set(known) & set(written)):
        return [Reading(first)]
    merged = "".join([statement.preamble[:start], *_merged(given, own, fillings)])
    if not is_whole:  # it repeats only part of the statement's preamble, so it may rely on the rest
        return [Reading(first), Reading(merged)]
    # In the statement's own words, a repeated command passes the gate and is not elaborated again for each proof.
    if not fillings and written[: len(known)] == known and set(modules) <= set(statement.imports):
        return [Reading(merged)]
    return [Reading(first), Reading(merged, after="gate")]


def _fillings(given: list[str], own: list[str]) -> dict[int, int]:
    """For each command of the statement that has a `sorry`, the place of the code's command that declares it again."""

    def name_of(command: str) -> str | None:
        return (found["name"] or "") if (found := TARGET.search(blanked(command))) else None

    holes = {place: name_of(command) for place, command in enumerate(given) if SORRY.search(blanked(command))}
    names = [name_of(command) for command in own] if holes else []
    return {place: names.index(name) for place, name in holes.items() if name is not None and name in names}


def _merged(given: list[str], own: list[str], fillings: dict[int, int]) -> list[str]:
    """The statement's commands and then the code's, where one that fills a hole takes its place, with its helpers."""
    waiting = Counter(_words(command) for place, command in enumerate(given) if place not in fillings)
    new = {}
    for place, command in enumerate(own):
        waiting[words := _words(command)] -= 1
        if words and waiting[words] < 0:
            new[place] = command if command.endswith("\n") else f"{command}\n"
    merged = list[str]()
    for place, command in enumerate(given):
        merged += [new.pop(n) for n in [*new] if n <= fillings[place]] if place in fillings else [command]
    return [*merged, "" if "".join(merged).endswith("\n") else "\n", *new.values()]


def _words(command: str) -> str:
    return " ".join(re.sub(r"--[^\n]*|/-.*?(?:-/|\Z)", "", command, flags=re.DOTALL).split())


def _needed_preamble(statement: Statement, plain: str) -> str:
    """The statement's header and definitions, up to the first that the code declares again."""
    own = {found["name"] for found in DECLARATION.finditer(plain)} - {statement.name}
    kept = []
    for command in commands(statement.preamble):
        declared = DECLARATION.search(blanked(command))
        is_repeated = command.startswith(("universe", "variable")) and command.strip() in plain
        if declared and declared["name"] in own:
            break
        kept += [] if is_repeated else [command]
    return "".join(kept).rstrip() + "\n\n" if kept else ""
