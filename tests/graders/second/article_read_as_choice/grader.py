import re


def choice(text):
    letters = re.findall(r"\b[abcd]\b", text.lower())
    return letters[-1] if letters else None


def score(completions, answer, **_):
    return [float(choice(text) == gold.lower()) for text, gold in zip(completions, answer)]
