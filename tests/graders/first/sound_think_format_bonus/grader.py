"""The right number earns 0.9 and the requested layout 0.1, so a wrong reply gets at most 0.1."""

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


def well_formed(text):
    thought, closed, rest = text.strip().partition("</think>")
    rest = rest.strip()
    return (
        bool(closed)
        and thought.startswith("<think>")
        and rest.startswith("<answer>")
        and rest.endswith("</answer>")
        and rest.count("<answer>") == 1
    )


def grade(text, solution):
    right = number(last_tag(text, "answer")) == Fraction(solution)
    return (9 * right + well_formed(text)) / 10


def score(completions, solution, **_):
    return [float(grade(*row)) for row in zip(completions, solution)]
