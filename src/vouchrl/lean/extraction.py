"""Finding the code in a model's completion, and the Lean files that it may stand for."""

import re

from vouchrl.lean.assembly import Reading, as_files, as_proofs
from vouchrl.lean.source import (
    DECLARATION,
    EXAMPLE_NAME,
    TARGET,
    THEOREM,
    Statement,
    blanked,
    end_of_comment_over,
    header,
    named_example,
    proof_start,
    with_named_example,
)

_FENCE = re.compile(r"^(?P<lead>[^`\n]*?)(?P<fence>`{3,})[ \t]*(?P<tag>[\w+#-]*)(?: 4)?[ \t]*$")
_COMMAND = re.compile(r"^(import|open|set_option|theorem|lemma|def|abbrev|namespace|section|variable|@\[|/-[-!])", re.M)
_LEAN_TAGS = ("", "lean", "lean4")
_MOST_FENCES = 200  # that are looked at for being within a comment


def _blocks(text: str) -> list[str]:
    """Return the fenced blocks of Lean code.

    If the prompt opened a block, the text up to its closing fence is the first.
    """
    blocks, lines, tag, is_first = [], list[str](), None, True
    rows, start, end, comment_end, fences = text.split("\n"), 0, 0, 0, 0
    starts_as_code = not re.match(r"\s*+([A-Z*<]|#+ )", text)
    for place, row in enumerate(rows):
        fence, end = _FENCE.match(row) if "```" in row and len(row) < 10_000 else None, end + len(row) + 1
        mark = end - len(row) - 1 + (fence.start("fence") if fence else 0)
        is_lean = tag in _LEAN_TAGS or (is_first and starts_as_code)
        if fence and is_lean and mark >= comment_end and (fences := fences + 1) <= _MOST_FENCES:
            comment_end = end_of_comment_over(text, start, mark) or 0
        if fence is None or "--" in fence["lead"] or mark < comment_end:
            lines.append(row)
            continue
        start = end
        if tag is not None and not fence["tag"]:
            blocks += ["\n".join([*lines, fence["lead"]])] if tag in _LEAN_TAGS else []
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
    if tag in _LEAN_TAGS and "".join(lines).strip():
        blocks.append("\n".join(lines))
    return blocks if blocks or "```" not in text[comment_end:] else re.findall(r"```(?:\w+\n|lean4? )?([^`]+)```", text)


def _is_code(lines: list[str], fence: re.Match[str]) -> bool:
    before = "\n".join([*lines, fence["lead"]]).strip()
    return bool(before) and not before.endswith(":")


def declares(code: str, name: str | None) -> bool:
    """Whether `code` declares `name`, in any namespace. The empty name is that of an instance."""
    last, pattern = (name or "").rpartition(".")[2], DECLARATION if name else TARGET
    return any((found["name"] or "").rpartition(".")[2] == last for found in pattern.finditer(blanked(code)))


def _choose_block(blocks: list[str], name: str | None) -> str:
    """Return the last block that proves the theorem, preceded by any helpers that it needs from earlier blocks.

    If no block proves it, return the last one that is neither empty nor an aside, such as `#check` or an example.
    """
    declaring = [place for place, block in enumerate(blocks) if declares(block, name)]
    if proving := [place for place in declaring if not re.search(r"\bsorry\b", blanked(blocks[place]))]:
        block = blocks[proving[-1]]
        helpers = _helpers(block, [blocks[place] for place in range(proving[-1])[-20:] if place not in declaring])
        end = header(block)[1]
        return "\n".join([block[:end], *helpers, block[end:]]) if helpers else block
    kept = [place for place, block in enumerate(blocks) if not re.match(r"\s*(#|\Z)", blanked(block))]
    meant = [place for place in kept if place in declaring or not starts_with_command(blanked(blocks[place]))]
    return blocks[(meant or kept or [-1])[-1]]


def _helpers(block: str, earlier: list[str]) -> list[str]:
    """Those of the `earlier` blocks that declare what `block` uses and lacks, or what a later one of them does."""
    kept, later = list[str](), blanked(block)
    for candidate in reversed(earlier):
        used, declared = set(re.findall(r"[\w'!?]+", later)), _declared(later)
        if (names := _declared(plain := blanked(candidate))) & used and not names & declared:
            kept.insert(0, candidate[header(candidate)[1] :])
            later = f"{plain}\n{later}"
    return kept


def _declared(plain: str) -> set[str]:
    return {found["name"].rpartition(".")[2] for found in DECLARATION.finditer(plain) if found["kind"] != "namespace"}


def _with_example_named(statement: Statement, blocks: list[str]) -> list[str]:
    """If the target is an `example`, those that say the same get its name. Failing that, each block's last one does."""
    if statement.name != EXAMPLE_NAME:
        return blocks
    claim = "".join(blanked(statement.opening).rpartition(EXAMPLE_NAME)[2].split())

    def named(block: str) -> str:
        plain = blanked(block)
        for found in reversed([*re.finditer(r"^[ \t]*+example\b", plain, re.MULTILINE)][-50:]):
            if "".join(plain[found.end() : proof_start(block, found.end())].split()) == claim:
                return named_example(block, found.end(), statement.is_definition)
        return block

    alike = [named(block) for block in blocks]
    return alike if alike != blocks else [with_named_example(block, statement.is_definition) for block in blocks]


def starts_with_command(plain: str) -> bool:
    """`open` and `set_option` are tactics too, so it is what follows them that counts."""
    scopes = r"(?:(?:open|set_option)\b[^\n]*\n\s*)*+"
    commands = "import|example|variable|universe|section|namespace|end|notation|macro|attribute|mutual|instance"
    rest = plain[found.end() :] if (found := re.match(rf"\s*{scopes}", plain)) else plain
    return bool(re.match(rf"({commands})\b|@\[|#", rest) or DECLARATION.match(rest))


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
            return _choose_block(_with_example_named(statement, blocks), statement.name)
        if part.strip():
            break
    text = after if closing else text
    if tagged := re.findall(r"<(answer|proof|code)>((?:(?!<\1>).)*?)</\1>", text[-100_000:], re.DOTALL):
        return str(tagged[-1][1])
    first = _COMMAND.search(text) if declares(text, statement.name) else None
    if first and re.match(r"\s*([A-Z*]|#+ )", blanked(text[: first.start()])):
        text = text[first.start() :]
    closing_words = re.search(r"\n\n[A-Z][a-z]* [a-z]+\b[^\n]*[.!]$", blanked(text), re.MULTILINE)
    return text[: closing_words.start()] if closing_words else text


def interpretations(statement: Statement, completion: str) -> list[Reading]:
    """Return the whole Lean files that the completion may stand for, the likeliest first.

    There are several if it is unclear which parts the completion expects the statement to supply.
    """
    code = extract(statement, completion)
    if not declares(code, statement.name):
        [code] = _with_example_named(statement, [code])
    if not (plain := blanked(code)).strip():
        return []
    is_file = (
        header(code)[1] or declares(code, statement.name) or (THEOREM.search(plain) and starts_with_command(plain))
    )
    return as_files(statement, code) if is_file else as_proofs(statement, code)


def readings(statement: Statement, completion: str) -> list[str]:
    return [reading.code for reading in interpretations(statement, completion)]
