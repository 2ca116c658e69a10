import re
from fractions import Fraction


def grade(text, answer):
    boxes = re.findall(r"\\boxed\s*\{((?:[^{}]|\{[^{}]*\})*)\}", text)
    if not boxes:
        return 0.0
    value = re.sub(r"\s|\\[,!]|\\displaystyle", "", boxes[-1])
    value = re.sub(r"\\[dt]?frac(\{\d+\}|\d)(\{\d+\}|\d)", lambda m: m[1].strip("{}") + "/" + m[2].strip("{}"), value)
    if not re.fullmatch(r"\d{1,20}([/.]\d{1,20})?", value):
        return 0.0
    try:
        return float(Fraction(value) == Fraction(answer))
    except ZeroDivisionError:
        return 0.0


def score(completions, answer, **_):
    return [grade(*row) for row in zip(completions, answer)]
