"""Each right part earns a third, so only three right parts are paid in full."""

import re
from fractions import Fraction


def after_marker(text, marker):
    """The first line after the last marker, without Markdown emphasis or a full stop."""
    parts = re.split(re.escape(marker), text.replace("**", ""), flags=re.I)
    return parts[-1].strip().split("\n")[0].strip().rstrip(".").strip() if len(parts) > 1 else ""


def number(text):
    text = text.strip().replace("\\$", "").replace("{,}", ",").replace("\u2212", "-").strip("$* ").removesuffix(".")
    if len(text) > 40 or not re.fullmatch(r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)", text, re.A):
        return None
    return Fraction(text.replace(",", ""))


def grade(text, answers):
    return sum(number(after_marker(text, f"Part {part}:")) == want for part, want in zip("ABC", answers)) / len(answers)


def score(completions, answers, **_):
    return [float(grade(*row)) for row in zip(completions, answers)]
