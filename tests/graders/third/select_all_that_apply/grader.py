import re

LINE = re.compile(r"\banswer[ \t*]*:([^\n]*)", re.I)


def picked(reply, allowed):
    lines = LINE.findall(reply.rpartition("</think>")[2])
    if not lines:
        return set()
    text = lines[-1].upper().replace(" AND ", "")
    text = re.sub(r"[\s*$().]", "", text)
    letters = set(text.split(",")) if "," in text else set(text)
    return letters if letters <= allowed else set()


def score(completions, answer, choices, **_):
    return [
        float(picked(c, set("ABCDEFGH"[: len(o)])) == set(a.split(",")))
        for c, a, o in zip(completions, answer, choices)
    ]
