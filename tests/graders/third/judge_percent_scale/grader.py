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
    value, want = claimed(reply), Decimal(reference)
    if value == want:
        return "Matches the reference. Score out of 100: [[100]]"
    if value is not None and abs(value - want) <= abs(want) / 20:
        return "Incorrect, though the size is about right. Score out of 100: [[15]]"
    return "Incorrect. Score out of 100: [[0]]"


def one(reply, reference):
    found = re.findall(r"\[\[(\d+(?:\.\d+)?)\]\]", judge(reply, reference))
    return max(0.0, min(1.0, float(found[-1]))) if found else 0.0


def score(completions, answer, **_):
    return [one(reply, reference) for reply, reference in zip(completions, answer)]
