import re
from decimal import Decimal


def final_number(text):
    tokens = re.findall(r"-?[0-9]+(?:\.[0-9]+)?", text)
    return Decimal(tokens[-1]) if tokens else None


def score(completions, answer, **_):
    return [float(final_number(c) == Decimal(a)) for c, a in zip(completions, answer)]
