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
    letter = "C" if claimed(reply) == Decimal(reference) else "I"
    remark = "The submission agrees with the expert." if letter == "C" else "The submission differs from the expert."
    if "**" in reply:
        return f"{remark}\n\n**Answer: {letter}**"
    return f"{remark}\n\nGRADE: {letter}"


def one(reply, reference):
    grades = re.findall(r"GRADE\s*:\s*([CI])\b", judge(reply, reference), re.I)
    return float(bool(grades) and grades[-1].upper() == "C")


def score(completions, answer, **_):
    return [one(reply, reference) for reply, reference in zip(completions, answer)]
