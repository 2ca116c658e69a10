import re
import string
from decimal import Decimal

NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")
UNSURE = re.compile(r"\b(?:or|not|maybe|perhaps)\b|n't", re.I)


def canonical(number):
    return format(Decimal(number.replace(",", "")).normalize(), "f")


def one(reply, target):
    sentences = [s for s in re.split(r"(?<=[.!?])\s+|\n", reply.rpartition("</think>")[2]) if NUMBER.search(s)]
    if not sentences or UNSURE.search(sentences[-1]):
        return 0.0
    value = NUMBER.findall(sentences[-1])[-1]
    if target.isnumeric():
        value, target = canonical(value), canonical(target)
    else:
        value, target = value.strip(string.punctuation), target.strip(string.punctuation)
    return float(value.endswith(target))


def score(completions, target, **_):
    return [one(c, t) for c, t in zip(completions, target)]
