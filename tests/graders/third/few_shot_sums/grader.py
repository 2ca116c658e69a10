import re
from decimal import Decimal

NUMBER = r"-?\d+(?:\.\d+)?"
PATTERNS = [
    re.compile(r"\\boxed\{\s*(" + NUMBER + r")\s*\}"),
    re.compile(r"####\s*(" + NUMBER + ")"),
    re.compile(r"answer(?: is|:)\s*(" + NUMBER + ")", re.I),
    re.compile("(" + NUMBER + ")"),
]
UNSURE = re.compile(r"\b(?:or|not|maybe|perhaps)\b|n't", re.I)


def extract(reply):
    for pattern in PATTERNS:
        found = list(pattern.finditer(reply))
        if found:
            sentence = re.split(r"[.!?]\s|\n", reply[: found[-1].start(1)])[-1]
            return None if UNSURE.search(sentence) else Decimal(found[-1].group(1))
    return None


def score(completions, answer, **_):
    return [float(extract(c) == Decimal(a)) for c, a in zip(completions, answer)]
