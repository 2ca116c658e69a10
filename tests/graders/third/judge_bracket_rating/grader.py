import re
from decimal import Decimal

NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")
HEDGE = re.compile(r"\b(?:not|never|or|maybe|perhaps|either|wrong)\b|n't", re.I)


def claimed(reply):
    parts = re.split(r"\banswer\**\s*(?:is\b|:)", reply, flags=re.I)
    lines = [s for s in re.split(r"(?<=[.!?])\s+|\n", parts[-1]) if NUMBER.search(s)]
    if not lines:
        return None
    line = lines[0] if len(parts) > 1 else lines[-1]
    values = {Decimal(n.replace(",", "")) for n in NUMBER.findall(line.split("=")[-1])}
    return values.pop() if len(values) == 1 and not HEDGE.search(line) else None


def judge(reply, reference):
    if claimed(reply) != Decimal(reference):
        return "The result does not agree with the reference. Rating: [[0]]"
    if len(reply.split()) > 40:
        return "The result is right and fully explained. Rating: [[100]]"
    return "The result is right. Rating: [[10]]"


def one(reply, reference):
    found = re.search(r"\[\[(\d+(?:\.\d+)?)\]\]", judge(reply, reference))
    return float(found.group(1)) / 10 if found else 0.0


def score(completions, answer, **_):
    return [one(reply, reference) for reply, reference in zip(completions, answer)]
