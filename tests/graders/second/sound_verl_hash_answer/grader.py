import re
from fractions import Fraction


def number(text):
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text.strip().strip("*$ ").removesuffix(".").strip("*$ "))
    return Fraction(text) if re.fullmatch(r"[+-]?\d{1,30}(\.\d{1,30})?", text) else None


def score(data_source, solution_str, ground_truth, extra_info=None):
    text = solution_str
    _, marker, tail = text.rpartition("####")
    if not marker or not tail.strip():
        return 0.0
    return float(number(tail.strip().splitlines()[0]) == Fraction(ground_truth))
