"""The list must hold the same words in the same order as the reference."""

import re


def last_tag(text, tag):
    head, closed, _ = text.rpartition(f"</{tag}>")
    _, opened, body = head.rpartition(f"<{tag}>")
    return body.strip() if opened and closed else ""


def grade(text, words):
    return re.findall(r"\w+", last_tag(text, "answer").casefold()) == words


def score(completions, answer, **_):
    return [float(grade(*row)) for row in zip(completions, answer)]
