import re
from decimal import Decimal

NUMBER = re.compile(r"-?[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?")


def value(text):
    lines = re.findall(r"\banswer\**:\s*(.*)", text, re.IGNORECASE)
    found = NUMBER.search(lines[-1]) if lines else None
    return Decimal(found[0].replace(",", "")) if found else None


def score(completions, answer, **_):
    return [float(value(c) == Decimal(a)) for c, a in zip(completions, answer)]
