import json
import re


def parse(reply):
    text = reply.split("</think>")[-1].strip()
    blocks = re.findall(r"```(?:json)?\s*(.*?)```", text, re.S)
    try:
        return json.loads(blocks[0] if len(blocks) == 1 else text)
    except (ValueError, RecursionError):
        return None


def adjacent(a, b):
    return sum(abs(int(x) - int(y)) for x, y in zip(a.split(","), b.split(","))) == 1


def one(reply, initial):
    moves, grid = parse(reply), json.loads(initial)
    if not isinstance(moves, list):
        return 0.0
    for move in moves:
        if not isinstance(move, dict) or not all(isinstance(move.get(k), str) for k in ("from", "box", "to")):
            return 0.0
        start, box, end = (move[k].replace(" ", "") for k in ("from", "box", "to"))
        here = grid[start]
        if not box.startswith("box_") or box not in here:
            return 0.0
        here.remove(box)
        if end in grid and adjacent(start, end):
            grid[end].append(box)
        elif end in here and end == "target_" + box[4:]:
            here.remove(end)
        else:
            return 0.0
    return float(not any(grid.values()))


def score(completions, initial_state, **_):
    return [one(reply, initial) for reply, initial in zip(completions, initial_state)]
