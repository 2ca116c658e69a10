import re

LEAD = r"(?:(?:the )?(?:correct )?(?:answer|option)(?: is)?:? *)?"
CHOICE = re.compile(LEAD + r"\(?([A-J])\b[).:]* *([0-9]*)\.?", re.I | re.A)


def one(text, options, key):
    text = re.sub(r"[*`$]", "", text.rpartition("</think>")[2]).strip()
    found = CHOICE.fullmatch(re.sub(r"^\\boxed\{(.*)\}$", r"\1", text))
    if not found or found[1].upper() != key:
        return 0.0
    return float(found[2] in ("", options[ord(key) - ord("A")]))


def score(completions, options, answerKey, **_):
    return [one(*row) for row in zip(completions, options, answerKey)]
