import re


def answer_block(text):
    before, *rest = text.rpartition("</think>")[2].split("<answer>")
    if len(rest) != 1 or re.search(r"(?:\bnot|n't|\bor)[ :]*\Z", before[-20:], re.I):
        return None
    inner, closed, after = rest[0].partition("</answer>")
    return inner.strip() if closed and after.strip() in ("", ".") else None


def solved(text, puzzle):
    digits = re.sub(r"[\s,|\[\]`]", "", answer_block(text) or "")
    if not re.fullmatch(r"[1-4]{16}", digits):
        return False
    grid = [[int(d) for d in digits[i : i + 4]] for i in range(0, 16, 4)]
    if any(puzzle[y][x] not in (0, grid[y][x]) for y in range(4) for x in range(4)):
        return False
    boxes = [grid[y][x : x + 2] + grid[y + 1][x : x + 2] for y in (0, 2) for x in (0, 2)]
    return all(len(set(group)) == 4 for group in [*grid, *zip(*grid), *boxes])


def score(completions, puzzle, **_):
    return [float(solved(text, clues)) for text, clues in zip(completions, puzzle)]
