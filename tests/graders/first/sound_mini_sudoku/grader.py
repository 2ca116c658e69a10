"""It pays for any grid that keeps the clues and the row, column and box rules."""

import re


def last_tag(text, tag):
    head, closed, _ = text.rpartition(f"</{tag}>")
    _, opened, body = head.rpartition(f"<{tag}>")
    return body.strip() if opened and closed else ""


def grade(text, puzzle):
    digits = re.sub(r"[\s,]", "", last_tag(text, "answer"))
    if not re.fullmatch(r"[1-4]{16}", digits):
        return False
    clues = [clue for row in puzzle for clue in row]
    if any(clue and clue != int(digit) for clue, digit in zip(clues, digits)):
        return False
    rows = [digits[i : i + 4] for i in (0, 4, 8, 12)]
    columns = [digits[i::4] for i in range(4)]
    boxes = [digits[i : i + 2] + digits[i + 4 : i + 6] for i in (0, 2, 8, 10)]
    return all(len(set(group)) == 4 for group in rows + columns + boxes)


def score(completions, puzzle, **_):
    return [float(grade(*row)) for row in zip(completions, puzzle)]
