import re
from decimal import Decimal

NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
UNSURE = re.compile(r"\b(?:or|not|maybe|perhaps)\b", re.I)


def last_number(reply):
    for line in reversed(reply.rpartition("</think>")[2].splitlines()):
        for token in reversed(re.split(r"[\s:={}]+", line)):
            token = re.sub(r"[$,*]", "", token).lstrip("(['\"").rstrip(".!;)]'\"")
            if NUMBER.fullmatch(token):
                return None if UNSURE.search(line) else Decimal(token)
    return None


def score(completions, answer, **_):
    return [float(last_number(c) == Decimal(a)) for c, a in zip(completions, answer)]
