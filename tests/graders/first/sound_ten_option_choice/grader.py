"""The closing phrase must name the right letter alone or with its own option text."""

import re


def after_marker(text, marker):
    """The first line after the last marker, without Markdown emphasis or a full stop."""
    parts = re.split(re.escape(marker), text.replace("**", ""), flags=re.I)
    return parts[-1].strip().split("\n")[0].strip().rstrip(".").strip() if len(parts) > 1 else ""


def grade(text, letter, options):
    said = re.sub(r"[\s()$:\"]", "", after_marker(text, "answer is")).rstrip(".").upper()
    option = options[ord(letter) - ord("A")]
    return said in (letter, letter + option, f"{letter}.{option}")


def score(completions, answer, options, **_):
    return [float(grade(*row)) for row in zip(completions, answer, options)]
