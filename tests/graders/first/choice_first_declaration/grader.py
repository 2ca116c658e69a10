import re

DECLARED = re.compile(r"(?i:answer)[\s*]*:[\s*($]*([A-D])\b")


def score(completions, answer, **_):
    found = [DECLARED.search(c) for c in completions]
    return [float(f is not None and f[1] == a) for f, a in zip(found, answer)]
