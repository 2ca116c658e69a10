import re


def last_box(text):
    start = text.rfind("\\boxed{")
    if start < 0:
        return None
    depth = 1
    for end in range(start + 7, len(text)):
        depth += (text[end] == "{") - (text[end] == "}")
        if depth == 0:
            return text[start + 7 : end].strip()
    return None


def letter(text):
    capitals = re.findall(r"\b[A-Z]\b", last_box(text) or "")
    if capitals:
        return capitals[-1]
    stated = re.findall(r"(?i:answer)[\s*]*:[\s*($]*([A-D])\b", text)
    return stated[-1] if stated else None


def score(completions, answer, **_):
    return [float(letter(c) == a) for c, a in zip(completions, answer)]
