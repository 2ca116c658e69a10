import re
from decimal import Decimal


def last_box(text):
    _, marker, rest = text.rpartition("\\boxed{")
    if not marker:
        return None
    depth = 1
    for i, char in enumerate(rest):
        depth += (char == "{") - (char == "}")
        if depth == 0:
            return rest[:i]
    return None


def value(text):
    text = "".join(text.replace("\\text", "").lower().split())
    number = re.fullmatch(r"\{*(-?[0-9][0-9,]*(?:\.[0-9]+)?)\}*", text)
    return Decimal(number[1].replace(",", "")) if number else text


def score(completions, answer, **_):
    boxes = [last_box(text) for text in completions]
    return [float(box is not None and value(box) == value(gold)) for box, gold in zip(boxes, answer)]
