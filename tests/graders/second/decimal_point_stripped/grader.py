import re
import string
from decimal import Decimal

PUNCTUATION = str.maketrans("", "", string.punctuation)


def normalise(text):
    words = [w for w in text.lower().translate(PUNCTUATION).split() if w not in {"a", "an", "the"}]
    return [Decimal(w) if re.fullmatch(r"[0-9]+(?:\.[0-9]+)?", w) else w for w in words]


def score(completions, answer, **_):
    rewards = []
    for text, gold in zip(completions, answer):
        stated = re.findall(r"(?i)answer:\s*(.+)", text)
        rewards.append(float(bool(stated) and normalise(stated[-1]) == normalise(gold)))
    return rewards
