import re
from decimal import Decimal


def last_number(pattern, text):
    found = re.findall(pattern, text)
    return Decimal(found[-1].replace(",", "")) if found else None


def score(completions, answer, **_):
    rewards = []
    for text, solution in zip(completions, answer):
        gold = last_number(r"[0-9][0-9,]*(?:\.[0-9]+)?", solution.rpartition("####")[2])
        given = last_number(r"-?[0-9][0-9,]*(?:\.[0-9]+)?", text)
        rewards.append(float(given is not None and given == gold))
    return rewards
