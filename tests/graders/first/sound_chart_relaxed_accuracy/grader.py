"""It pays for one number within the 5% that the prompt allows."""

import re
from fractions import Fraction


def last_tag(text, tag):
    head, closed, _ = text.rpartition(f"</{tag}>")
    _, opened, body = head.rpartition(f"<{tag}>")
    return body.strip() if opened and closed else ""


def number(text):
    text = text.strip().replace("\\$", "").replace("{,}", ",").replace("\u2212", "-").strip("$* ").removesuffix(".")
    if len(text) > 40 or not re.fullmatch(r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)", text, re.A):
        return None
    return Fraction(text.replace(",", ""))


TOLERANCE = Fraction(5, 100)


def grade(text, label):
    got, want = number(last_tag(text, "answer").removesuffix("mm")), Fraction(label)
    return got is not None and abs(got - want) <= TOLERANCE * abs(want)


def score(completions, label, **_):
    return [float(grade(*row)) for row in zip(completions, label)]
