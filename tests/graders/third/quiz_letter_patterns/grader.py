import re

STATED = re.compile(r"\b(?i:answer)[\s*]*(?::|-|is\b)[\s*]*\(?([A-Z]|[a-d](?=[).*]*\s*$))\b([^\n]*)")
SECOND = re.compile(r"[)*]*\s*(?:,|/|or\b|and\b)\s*\(?[A-D]\b")
FALLBACKS = [
    re.compile(r"\\boxed\{([A-Z])\}"),
    re.compile(r"\(([A-Z])\)"),
    re.compile(r"\*\*([A-Z])\*\*"),
    re.compile(r"\A\s*([A-D])[.)]?\s*\Z"),
]


def extract(reply):
    reply = reply.rpartition("</think>")[2]
    stated = STATED.findall(reply)
    if stated:
        letter, rest = stated[-1]
        return None if SECOND.match(rest) else letter.upper()
    for pattern in FALLBACKS:
        found = pattern.search(reply)
        if found:
            return found.group(1)
    return None


def score(completions, answer, **_):
    return [float(extract(c) == a) for c, a in zip(completions, answer)]
