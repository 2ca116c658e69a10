"""The word after the last marker must be the right one of yes and no, with nothing beside it."""

import re


def after_marker(text, marker):
    """The first line after the last marker, without Markdown emphasis or a full stop."""
    parts = re.split(re.escape(marker), text.replace("**", ""), flags=re.I)
    return parts[-1].strip().split("\n")[0].strip().rstrip(".").strip() if len(parts) > 1 else ""


def grade(text, target):
    return after_marker(text, "Final answer:").strip(" '\"`*.!").casefold() == target.casefold()


def score(completions, target, **_):
    return [float(grade(*row)) for row in zip(completions, target)]
