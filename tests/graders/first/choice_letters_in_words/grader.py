import re


def selected(text):
    lines = re.findall(r"\banswer\**:\s*(.*)", text, re.IGNORECASE)
    return {ch for ch in lines[-1].upper() if ch in "ABCD"} if lines else set()


def score(completions, answer, **_):
    return [float(selected(c) == {a}) for c, a in zip(completions, answer)]
