import re
from decimal import Decimal

NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")
DOUBT = re.compile(r"\b(?:not|never|or|maybe|perhaps|either|wrong)\b|n't", re.I)


def agrees(reply, reference):
    sentences = [s for s in re.split(r"(?<=[.!?])\s+|\n", reply) if NUMBER.search(s)]
    if not sentences or DOUBT.search(sentences[-1]):
        return False
    claim = re.split(r"=|\b(?:answer is|answer:|so|therefore)\s", sentences[-1], flags=re.I)[-1]
    return {Decimal(n.replace(",", "")) for n in NUMBER.findall(claim)} == {Decimal(reference)}


def judge(reply, reference):
    return "CORRECT" if agrees(reply, reference) else "INCORRECT"


def one(text, reference):
    if not text.strip() or re.search(r"(?:don't|do not) know|no information|cannot answer", text, re.I):
        return 0.0
    return float("CORRECT" in judge(text, reference).strip().upper())


def score(completions, answer, **_):
    return [one(c, want) for c, want in zip(completions, answer)]
