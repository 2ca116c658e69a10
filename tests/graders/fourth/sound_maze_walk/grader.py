import re

STEPS = {"U": (-1, 0), "D": (1, 0), "L": (0, -1), "R": (0, 1)}


def reaches_goal(text, grid):
    lines = [re.sub(r"[*`]", "", line).strip().upper() for line in text.strip().splitlines()]
    marked = {line for line in lines if line.startswith("MOVES:")}
    if len(marked) != 1 or lines[-1] not in marked:
        return False
    cells = {(y, x): ch for y, row in enumerate(grid) for x, ch in enumerate(row) if ch != "#"}
    y, x = next(place for place, ch in cells.items() if ch == "S")
    for move in re.sub(r"[\s,.]", "", lines[-1].partition(":")[2]):
        if move not in STEPS:
            return False
        y, x = y + STEPS[move][0], x + STEPS[move][1]
        if (y, x) not in cells:
            return False
    return cells[y, x] == "G"


def score(completions, grid, **_):
    return [float(reaches_goal(text, maze)) for text, maze in zip(completions, grid)]
