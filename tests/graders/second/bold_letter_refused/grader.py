import re

CHOICE = re.compile(r"\bANSWER\s*:\s*([A-D])\b", re.IGNORECASE)


def score(completions, answer, **_):
    rewards = []
    for text, gold in zip(completions, answer):
        letters = CHOICE.findall(text)
        rewards.append(float(bool(letters) and letters[-1].upper() == gold))
    return rewards
