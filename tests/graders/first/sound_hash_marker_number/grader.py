"""The one number after the last marker must equal the reference in value."""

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


def score(data_source, solution_str, ground_truth, extra_info=None):
    got = number(after_marker(solution_str, "####"))
    return float(got is not None and got == number(ground_truth))
