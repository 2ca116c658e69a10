import re
from decimal import Decimal

TAGGED = re.compile(r"<FINAL_ANSWER>(.*?)</FINAL_ANSWER>", re.S | re.I)
VALUE = re.compile(r"\$?\s*(-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?)(?:\s*thousand(?: dollars)?)?\.?")


def one(reply, reference):
    block = TAGGED.search(reply)
    value = VALUE.fullmatch(block.group(1).strip(" \t\r\n*")) if block else None
    if not value:
        return 0.0
    return float(Decimal(value.group(1).replace(",", "")) == Decimal(reference))


def score(completions, answer, **_):
    return [one(c, a) for c, a in zip(completions, answer)]
