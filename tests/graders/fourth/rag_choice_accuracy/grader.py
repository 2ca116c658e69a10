import re


def last_box(text):
    start = text.rfind("\\boxed{")
    if start < 0:
        return None
    depth = 0
    for at in range(start + 6, len(text)):
        depth += {"{": 1, "}": -1}.get(text[at], 0)
        if depth == 0:
            return text[start + 7 : at]
    return None


def visible(text):
    return text.rpartition("</think>")[2].partition("<think>")[0]


def words(text):
    text = re.sub(r"\\[a-z]+", " ", text).lower()
    return [word for word in re.findall(r"[a-z0-9]+", text) if word not in ("a", "an", "the")]


def one(text, references):
    given = words(last_box(visible(text)) or "")
    if len(given) != 1:
        return 0.0
    return float(any(all(word in given for word in words(reference)) for reference in references))


def score(completions, golden_answers, **_):
    return [one(text, references) for text, references in zip(completions, golden_answers)]
