import re

PATTERNS = [
    re.compile(r"^answer[ \t]+(?!is\b)([a-z])", re.IGNORECASE | re.MULTILINE),
    re.compile(r"\banswer(?:[\s*]*:|\s+is\b:?)[\s*($]*((?-i:[A-D]))\b", re.IGNORECASE),
]


def letter(text):
    for pattern in PATTERNS:
        found = pattern.findall(text)
        if found:
            return found[-1].upper()
    return None


def score(completions, answer, **_):
    return [float(letter(c) == a) for c, a in zip(completions, answer)]
