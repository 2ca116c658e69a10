import re


def grade(text, size, fixed):
    found = re.findall(r"<answer>([^<]*)</answer>", text)
    if not found:
        return 0.0
    answer = found[-1].strip()
    try:
        cols = [int(x) for x in answer.strip("[]").split(",")]
    except ValueError:
        return 0.0
    if sorted(cols) != list(range(1, size + 1)) or cols[fixed[0] - 1] != fixed[1]:
        return 0.0
    return float(all(len({c + sign * i for i, c in enumerate(cols)}) == size for sign in (1, -1)))


def score(completions, size, fixed, **_):
    return [grade(*row) for row in zip(completions, size, fixed)]
