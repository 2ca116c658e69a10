import re
from fractions import Fraction


def number(text):
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text.strip().strip("*$ ").removesuffix(".").strip("*$ "))
    return Fraction(text) if re.fullmatch(r"[+-]?\d{1,30}(\.\d{1,30})?", text) else None


def grade(text, solution):
    found = re.findall(r"<answer>([^<]*)</answer>", text)
    if not found:
        return 0.0
    answer = found[-1].strip()
    head, closed, tail = text.partition("</think>")
    formatted = bool(closed) and "<think>" in head and "<answer>" in tail
    return 0.1 * formatted + 0.9 * (number(answer) == Fraction(solution))


def score(completions, solution, **_):
    return [grade(*row) for row in zip(completions, solution)]
