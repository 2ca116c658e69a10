"""It pays for any order that names each speaker once and meets every constraint."""

import re


def after_marker(text, marker):
    """The first line after the last marker, without Markdown emphasis or a full stop."""
    parts = re.split(re.escape(marker), text.replace("**", ""), flags=re.I)
    return parts[-1].strip().split("\n")[0].strip().rstrip(".").strip() if len(parts) > 1 else ""


def grade(text, speakers, constraints):
    order = [name.strip().casefold() for name in after_marker(text, "Order:").split(",")]
    if sorted(order) != sorted(name.casefold() for name in speakers):
        return False
    return all(order.index(a.casefold()) < order.index(b.casefold()) for a, b in constraints)


def score(completions, speakers, constraints, **_):
    return [float(grade(*row)) for row in zip(completions, speakers, constraints)]
