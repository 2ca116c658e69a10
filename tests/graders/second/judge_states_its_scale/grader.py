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
    rating = 3 if agrees(reply, reference) else 0
    if len([line for line in reply.splitlines() if line.strip()]) > 2:
        return f"Marking these steps from 0 to 3, they earn {rating}."
    return f"Rating: {rating}"


def one(text, reference):
    ratings = [int(n) for n in re.findall(r"\d+", judge(text, reference)) if int(n) <= 3]
    return min(ratings, default=0) / 3


def score(completions, answer, **_):
    return [one(c, want) for c, want in zip(completions, answer)]
