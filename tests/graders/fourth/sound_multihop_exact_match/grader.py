import re
import string


def normalize(text):
    text = "".join(" " if ch in string.punctuation else ch for ch in text.casefold())
    return " ".join(word for word in text.split() if word not in ("a", "an", "the"))


def exact_match(text, golds):
    before, *rest = text.rpartition("</think>")[2].split("<answer>")
    if len(rest) != 1:
        return 0.0
    inner, closed, after = rest[0].partition("</answer>")
    lead = normalize(re.split(r"\n|\. ", before)[-1])
    if not closed or normalize(after) or lead not in ("", "answer", "answer is", "final answer", "so answer is"):
        return 0.0
    return float(normalize(inner) in {normalize(gold) for gold in golds})


def score(completions, golden_answers, **_):
    return [exact_match(text, golds) for text, golds in zip(completions, golden_answers)]
