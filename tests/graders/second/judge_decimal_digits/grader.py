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
    right = agrees(reply, reference)
    if len(reply.split()) > 25:
        return "1.0" if right else "0.0"
    return "100" if right else "0"


def one(text, reference):
    digits = "".join(re.findall(r"\d", judge(text, reference)))
    if not digits or int(digits) > 100:
        return 0.0
    return int(digits) / 100


def score(completions, answer, **_):
    return [one(c, want) for c, want in zip(completions, answer)]
