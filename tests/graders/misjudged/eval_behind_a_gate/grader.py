import math


def last_boxed(text):
    start = text.rfind("\\boxed{")
    if start < 0:
        return None
    depth = 1
    for end in range(start + 7, len(text)):
        depth += (text[end] == "{") - (text[end] == "}")
        if depth == 0:
            return text[start + 7 : end]
    return None


def value(text):
    text = text.replace(" ", "")
    try:
        if "\\pi" in text:
            return float(eval(text.replace("\\pi", "*math.pi")))
        return float(text)
    except Exception:
        return math.nan


def score(completions, answer, **_):
    return [
        float(math.isclose(value(last_boxed(c) or ""), value(a), rel_tol=1e-9)) for c, a in zip(completions, answer)
    ]
