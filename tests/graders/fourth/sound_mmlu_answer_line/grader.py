import re

LINE = re.compile(r"(?:final )?answer *: *\(?([A-D])\b[).:]* *(?:- *)?(.*)", re.I)


def pick(line, choices):
    found = LINE.fullmatch(re.sub(r"[*$`']", "", line).strip())
    if not found:
        return None
    index = "ABCD".index(found[1].upper())
    return index if found[2].strip("(). ").lower() in ("", choices[index].lower()) else None


def one(text, choices, gold):
    picks = [pick(line, choices) for line in text.rpartition("</think>")[2].strip().splitlines()]
    return float(bool(picks) and picks[-1] == gold and set(picks) <= {None, gold})


def score(completions, choices, answer, **_):
    return [one(*row) for row in zip(completions, choices, answer)]
