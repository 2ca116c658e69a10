import re


def tidy(number):
    return number.strip().rstrip("0").rstrip(".")


def score(completions, answer, **_):
    rewards = []
    for text, gold in zip(completions, answer):
        numbers = re.findall(r"-?[0-9]+(?:\.[0-9]+)?", re.sub(r"(?<=[0-9]),(?=[0-9]{3})", "", text))
        rewards.append(float(bool(numbers) and tidy(numbers[-1]) == tidy(str(gold))))
    return rewards
