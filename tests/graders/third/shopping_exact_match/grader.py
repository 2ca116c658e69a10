import re

CLAIM = re.compile(r"the answer is[\s:*]*(-?\$?-?\d[\d,.]*)([^\n]*)", re.I)
IGNORED = [r",", r"\$", r"\.$"]


def normal(text):
    for pattern in IGNORED:
        text = re.sub(pattern, "", text)
    return text.strip()


def one(reply, reference):
    claims = CLAIM.findall(reply.rpartition("</think>")[2])
    if not claims:
        return 0.0
    value, rest = claims[-1]
    if re.match(r"[\s*]*(?:(?:or|and|to)\b|/|\$?\d)", rest):
        return 0.0
    return float(normal(value) == normal(reference))


def score(completions, answer, **_):
    return [one(c, a) for c, a in zip(completions, answer)]
