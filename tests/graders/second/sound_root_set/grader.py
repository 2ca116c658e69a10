import re
from fractions import Fraction


def number(text):
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text.strip().strip("*$ ").removesuffix(".").strip("*$ "))
    return Fraction(text) if re.fullmatch(r"[+-]?\d{1,30}(\.\d{1,30})?", text) else None


def grade(text, roots):
    found = re.findall(r"<answer>([^<]*)</answer>", text)
    if not found:
        return 0.0
    answer = found[-1].strip()
    parts = answer.strip("{}[]").split(",")
    return float({number(part.strip().removeprefix("x").lstrip(" =")) for part in parts} == set(roots))


def score(completions, roots, **_):
    return [grade(*row) for row in zip(completions, roots)]
