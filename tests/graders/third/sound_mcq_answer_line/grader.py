import re


def final_line(text):
    """The last line, or "" where the line above introduces it as an alternative or as a mistake."""
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t$") not in ("", "\\[", "\\]")]
    lead = r"(?:\b(?:or|answer is not|answer isn't):?|\b(?:is wrong|is incorrect|wrong answer|not the answer):)$"
    if not lines or (len(lines) > 1 and re.search(lead, lines[-2], re.I)):
        return ""
    return lines[-1]


def letter(line, options):
    found = re.fullmatch(r"(?:final )?answer\s*:\s*\(?([A-D])\b[).:]*\s*(.*?)\.?", line.strip(), re.I)
    if not found:
        return None
    pick = found[1].upper()
    return pick if found[2].strip("-() ").casefold() in ("", options["ABCD".index(pick)].casefold()) else None


def one(text, options, gold):
    text = re.sub(r"[*$`]", "", text)
    picks = {letter(line, options) for line in text.splitlines()} - {None}
    return float(picks == {gold} and letter(final_line(text), options) == gold)


def score(completions, choices, answer, **_):
    return [one(*row) for row in zip(completions, choices, answer)]
