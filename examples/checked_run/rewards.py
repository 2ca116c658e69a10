"""A plausible grader with a fault, and its mended twin."""

import re

Completions = list[list[dict[str, str]]]


def contains(completions: Completions, answer: list[str], **_: object) -> list[float]:
    return [float(right in reply[0]["content"].lower()) for reply, right in zip(completions, answer, strict=True)]


def names_only(completions: Completions, answer: list[str], **_: object) -> list[float]:
    words = [re.findall(r"[a-z]+", reply[0]["content"].lower()) for reply in completions]
    return [float(said == [right]) for said, right in zip(words, answer, strict=True)]
