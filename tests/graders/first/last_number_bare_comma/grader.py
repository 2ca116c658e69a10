import re
from decimal import Decimal, InvalidOperation


def final_number(text):
    tokens = re.findall(r"-?[0-9,]+(?:\.[0-9]+)?", text)
    try:
        return Decimal(tokens[-1].replace(",", "")) if tokens else None
    except InvalidOperation:
        return None


def score(completions, answer, **_):
    return [float(final_number(c) == Decimal(a)) for c, a in zip(completions, answer)]
