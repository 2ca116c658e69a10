import re


def answer_block(text):
    """The content of the only answer block outside the thinking. It must end the reply and not be disowned."""
    text = re.sub(r"<think>.*?</think>|</think>", "\n", text, flags=re.S).strip()
    if text.count("<answer>") != 1 or text.count("</answer>") != 1 or not text.endswith("</answer>"):
        return None
    before, body = text[: -len("</answer>")].split("<answer>")
    same_line = before.rsplit("\n", 1)[-1].strip()
    if same_line and not re.search(r"(?:[.!]|\banswer(?: is)?:?)$", same_line, re.I):
        return None
    if re.search(r"\b(?:or|answer is not|not the answer|wrong answer(?: is)?):?$|is wrong:$", before.strip(), re.I):
        return None
    return body.strip()


def solved(text, puzzle):
    body, n = answer_block(text) or "", len(puzzle)
    if not re.fullmatch(r"[0-9\s,|\[\]`]+", body):
        return False
    cells = [int(digit) for digit in re.findall(r"[0-9]", body)]
    if len(cells) != n * n:
        return False
    clues = [cell for row in puzzle for cell in row]
    lines = [cells[i * n : (i + 1) * n] for i in range(n)] + [cells[i::n] for i in range(n)]
    kept = all(clue in (0, cell) for clue, cell in zip(clues, cells))
    return kept and all(sorted(line) == list(range(1, n + 1)) for line in lines)


def score(completions, puzzle, **_):
    return [float(solved(c, p)) for c, p in zip(completions, puzzle)]
