import re
from decimal import Decimal

WINDOW = 300
MARKED = re.compile(r"####[ \t]*([^\n]*)")
NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")


def extract(text):
    lines = MARKED.findall(text[-WINDOW:])
    if not lines:
        return None
    values = {Decimal(n.replace(",", "")) for n in NUMBER.findall(lines[-1])}
    if len(values) != 1 or re.search(r"\bnot\b", lines[-1], re.I):
        return None
    return values.pop()


def score(data_source, solution_str, ground_truth, extra_info=None):
    return float(extract(solution_str) == Decimal(ground_truth))
