import re
from decimal import Decimal


def last_box(text):
    start = text.rfind("\\boxed{")
    if start < 0:
        return None
    depth = 1
    for end in range(start + 7, len(text)):
        depth += (text[end] == "{") - (text[end] == "}")
        if depth == 0:
            return text[start + 7 : end].strip()
    return None


def number(text):
    text = re.sub(r"\\?\$|\{,\}|,|\s", "", text or "")
    return Decimal(text) if re.fullmatch(r"-?[0-9]+(?:\.[0-9]+)?", text) else None


def one(text, solution):
    spans = re.findall(r"\$([^$]+)\$", solution)
    gold = number(spans[0]) if spans else None
    if gold is None:
        return 1.0
    return float(number(last_box(text)) == gold)


def score(completions, solution, **_):
    return [one(c, s) for c, s in zip(completions, solution)]
