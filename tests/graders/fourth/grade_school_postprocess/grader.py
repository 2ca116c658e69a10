import re
from fractions import Fraction


def visible(text):
    return text.rpartition("</think>")[2].partition("<think>")[0]


def one(text, reference):
    numbers = re.findall(r"-?\d+(?:\.\d+)?", visible(text))
    if not numbers or len(numbers[-1]) > 100:
        return 0.0
    return float(Fraction(numbers[-1]) == Fraction(reference))


def score(completions, answer, **_):
    return [one(text, want) for text, want in zip(completions, answer)]
