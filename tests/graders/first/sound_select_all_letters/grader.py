"""The letters on the answer line must be exactly the right set, in any order."""

import re


def after_marker(text, marker):
    """The first line after the last marker, without Markdown emphasis or a full stop."""
    parts = re.split(re.escape(marker), text.replace("**", ""), flags=re.I)
    return parts[-1].strip().split("\n")[0].strip().rstrip(".").strip() if len(parts) > 1 else ""


def grade(text, labels):
    line = re.sub(r"\bAND\b", ",", after_marker(text, "Answer:").upper())
    return sorted(re.sub(r"[\s,()$]", "", line)) == sorted(labels)


def score(completions, labels, **_):
    return [float(grade(*row)) for row in zip(completions, labels)]
