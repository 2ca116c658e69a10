import re


def visible(text):
    return text.rpartition("</think>")[2].partition("<think>")[0]


def extract(text):
    letters = re.findall(r"\\boxed\{[^A-Za-z{}]*([A-Z])[^A-Za-z{}]*\}", visible(text))
    return letters[-1] if letters else None


def score(completions, expected_answer, **_):
    return [float(extract(text) == want) for text, want in zip(completions, expected_answer)]
