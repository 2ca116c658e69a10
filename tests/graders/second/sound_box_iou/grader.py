import re


def grade(text, bbox):
    found = re.findall(r"<answer>([^<]*)</answer>", text)
    if not found:
        return 0.0
    answer = found[-1].strip()
    try:
        x1, y1, x2, y2 = map(float, answer.strip("[]").split(","))
    except ValueError:
        return 0.0
    if not (0 <= x1 < x2 < 1e6 and 0 <= y1 < y2 < 1e6):
        return 0.0
    a, b, c, d = bbox
    shared = max(0, min(x2, c) - max(x1, a)) * max(0, min(y2, d) - max(y1, b))
    return shared / ((x2 - x1) * (y2 - y1) + (c - a) * (d - b) - shared)


def score(completions, bbox, **_):
    return [grade(*row) for row in zip(completions, bbox)]
