"""A TRL reward function: it gets the completions, and each column of the data by name."""

import re

LABELS = {"bug", "feature"}


def score(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[float]:
    """1 for naming the right label and no other."""
    named = [set(re.findall(r"[a-z]+", reply[0]["content"].lower())) & LABELS for reply in completions]
    return [float(labels == {right}) for labels, right in zip(named, answer, strict=True)]
