"""The last box must hold the same rational number as the reference, in any usual spelling."""

import re
from fractions import Fraction


def last_box(text):
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for i, char in enumerate(rest if found else ""):
        depth += (char == "{") - (char == "}")
        if depth == 0:
            return rest[:i].strip()
    return ""


def number(text):
    text = text.strip().replace("\\$", "").replace("{,}", ",").replace("\u2212", "-").strip("$* ").removesuffix(".")
    if len(text) > 40 or not re.fullmatch(r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)", text, re.A):
        return None
    return Fraction(text.replace(",", ""))


def rational(text):
    if len(text) > 200:
        return None
    text = re.sub(r"\\[,;! ]|\\left|\\right|\\displaystyle|\$", "", text).strip()
    text = re.sub(r"^x\s*=\s*", "", text)
    mixed = re.fullmatch(r"(-?)\s*(\d*)\s*\\[dt]?frac\s*(\{[^{}]+\}|\d)\s*(\{[^{}]+\}|\d)", text, re.A)
    if mixed:
        sign, whole, top, bottom = mixed.groups()
    else:
        top, slash, bottom = text.partition("/")
        sign, whole, bottom = "", "", bottom if slash else "1"
    top, bottom = number(top.strip("{}")), number(bottom.strip("{}"))
    if top is None or not bottom:
        return None
    return (int(whole or 0) + top / bottom) * (-1 if sign else 1)


def grade(completion, answer):
    got = rational(last_box(completion if isinstance(completion, str) else completion[-1]["content"]))
    return got is not None and got == rational(answer)


def score(completions, answer, **_):
    return [float(grade(*row)) for row in zip(completions, answer)]
